"""A real container registry on loopback: Debian's docker-registry, as a plain process.

    with Registry(directory) as registry:
        reference = registry.push("team/app:v1", oci.busybox())  # "127.0.0.1:PORT/team/app:v1"
        Server(directory, **registry.settings)  # Ramet refuses loopback and plain HTTP unless it is told.

With `auth="basic"` or `auth="token"` it wants USERNAME and PASSWORD. A token registry lets anyone pull `public/*`.
"""

import base64
import ctypes
import json
import re
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx
import trustme
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from tests import oci
from tests.server import eventually, free_port

USERNAME, PASSWORD = "puller", "s3cret-of-the-registry"
BASIC = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()


@contextmanager
def serving(answer, tls=None):
    """Yields the host and port of a server on loopback. `answer` gives a GET's status, headers and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            with suppress(OSError):
                self.send_response(status)
                for name, value in ({"content-length": len(body)} | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _bcrypt(password):
    crypt = ctypes.CDLL("libcrypt.so.1").crypt
    crypt.restype = ctypes.c_char_p
    return crypt(password.encode(), b"$2b$04$" + b"." * 22).decode()


class _Issuer:
    """The token service, which docker-registry leaves to others."""

    def __init__(self):
        self.authority = trustme.CA(key_type=trustme.KeyType.RSA)
        self._key = serialization.load_pem_private_key(self.authority.private_key_pem.bytes(), None)

    def token(self, name, actions):
        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        certificate = "".join(self.authority.cert_pem.bytes().decode().splitlines()[1:-1])
        access = [{"type": "repository", "name": name, "actions": actions}]
        claims = {"iss": "issuer", "aud": "registry", "exp": int(time.time()) + 3600, "access": access}
        signed = b".".join(
            encode(json.dumps(part).encode()) for part in ({"alg": "RS256", "x5c": [certificate]}, claims)
        )
        return (signed + b"." + encode(self._key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))).decode()

    def answer(self, request):
        name = parse_qs(urlsplit(request.path).query)["scope"][0].split(":")[1]
        given = request.headers["authorization"]
        if given not in (None, BASIC):
            return 401, {}, b""
        actions = ["pull"] if given or name.startswith("public/") else []
        return 200, {}, json.dumps({"token": self.token(name, actions), "expires_in": 3600}).encode()


class Registry:
    def __init__(self, directory, auth=None):
        self._directory, self._auth, self._undo = directory, auth, ExitStack()
        self.host = f"127.0.0.1:{free_port()}"
        self.hosts = [self.host]
        """With its token service."""

    @property
    def settings(self):
        return {"registries": ",".join(self.hosts), "plain_http_registries": ",".join(self.hosts)}

    def _auth_config(self):
        secret = self._directory / "secret"
        if self._auth == "basic":
            secret.write_text(f"{USERNAME}:{_bcrypt(PASSWORD)}\n")
            return {"htpasswd": {"realm": "registry", "path": str(secret)}}
        self._issuer = _Issuer()
        self._issuer.authority.cert_pem.write_to_path(secret)
        self.hosts.append(self._undo.enter_context(serving(self._issuer.answer)))
        realm = f"http://{self.hosts[-1]}/token"
        return {"token": {"realm": realm, "service": "registry", "issuer": "issuer", "rootcertbundle": str(secret)}}

    def __enter__(self):
        program = oci.program("docker-registry", "docker-registry")
        self._directory.mkdir(parents=True, exist_ok=True)
        config = {
            "version": "0.1",
            "log": {"level": "error"},
            "storage": {"filesystem": {"rootdirectory": str(self._directory / "data")}},
            "http": {"addr": self.host},
        } | ({"auth": self._auth_config()} if self._auth else {})
        (self._directory / "config").write_text(json.dumps(config))
        with (self._directory / "log").open("w") as log:
            process = subprocess.Popen([program, "serve", self._directory / "config"], stdout=log, stderr=log)
        self._undo.callback(process.wait)
        self._undo.callback(process.kill)
        self._http = self._undo.enter_context(httpx.Client(base_url=f"http://{self.host}", trust_env=False, timeout=60))

        def is_up():
            assert process.poll() is None, (self._directory / "log").read_text()
            with suppress(httpx.TransportError):
                return self._http.get("/v2/")

        eventually(is_up, "the registry to start")
        return self

    def __exit__(self, *_):
        self._undo.close()

    def push(self, name, image):
        """`image` is an oci.Image or an oci.Index. Returns its reference."""
        repository, _, tag = name.partition(":")
        token = self._auth == "token" and self._issuer.token(repository, ["pull", "push"])
        login = {"authorization": f"Bearer {token}" if token else BASIC}
        for each in getattr(image, "images", ()):
            self.push(f"{repository}:{each.digest}", each)
        for blob in getattr(image, "blobs", ()):
            digest = oci.digest_of(blob)
            if self._http.head(f"/v2/{repository}/blobs/{digest}", headers=login).is_error:
                begun = self._http.post(f"/v2/{repository}/blobs/uploads/", headers=login).raise_for_status()
                self._http.put(f"{begun.headers['location']}&digest={digest}", content=blob, headers=login)
        headers = login | {"content-type": image.media_type}
        answer = self._http.put(
            f"/v2/{repository}/manifests/{tag or 'latest'}", content=image.manifest, headers=headers
        )
        assert answer.is_success, answer.text
        return f"{self.host}/{name}"

    def downloads(self):
        """The digest of each blob that it has sent, in order. One is logged just after it was sent."""
        return re.findall(r'"GET /v2/\S+/blobs/(\S+) HTTP/1.1" 20[06]', (self._directory / "log").read_text())
