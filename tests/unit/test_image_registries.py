"""Pulls from a real registry, and from servers in front of it that fail, redirect or limit. All are on loopback."""

import asyncio
import random
import ssl
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from email.utils import formatdate
from ipaddress import ip_address

import httpx
import pytest
import trustme

from hostagent.images import repository
from hostagent.images.destinations import Rules, is_public
from hostagent.images.pace import retry_after_s
from hostagent.images.registries import Registries
from hostagent.images.scratch import Scratch
from ramet.build_wire import BadImage, Image, Login, RegistryRateLimited, RegistryUnavailable
from ramet.config import Settings
from ramet.files import MIB
from tests import oci
from tests.registry import BASIC, PASSWORD, USERNAME, Registry, serving

LOGIN = Login(username=USERNAME, password=PASSWORD)
SMALL = oci.Image((oci.layer(oci.file("f", "small")),), {"Env": ["A=b=c", "odd"], "User": "7:8", "Cmd": None})
LARGE = oci.Image((oci.layer(oci.file("f", random.Random(0).randbytes(4 * MIB)), compression=""),))


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        registry.push("app:small", SMALL)
        registry.push("app:large", LARGE)
        yield registry


@pytest.fixture
def front(registry):
    """Starts a server that has `answer(request, relay)`, where `relay()` gives the registry's answer."""
    with ExitStack() as servers, httpx.Client(base_url=f"http://{registry.host}", trust_env=False) as client:

        def relay(request):
            asked = {name: request.headers[name] for name in ("accept", "range") if name in request.headers}
            answer = client.get(request.path, headers=asked)
            kept = {name: value for name, value in answer.headers.items() if name == "content-range"}
            return answer.status_code, kept, answer.content

        def start(answer=lambda request, relay: relay(), tls=None):
            return servers.enter_context(serving(lambda request: answer(request, lambda: relay(request)), tls))

        yield start


@pytest.fixture
async def puller(tmp_path, monkeypatch):
    """Makes a function that pulls, from the hosts to allow over plain HTTP and other settings."""
    monkeypatch.setattr(repository, "FIRST_BACKOFF_S", 0.01)
    opened = []

    def make(*hosts, **options):
        settings = Settings(**{"registries": hosts, "plain_http_registries": hosts} | options)
        opened.append(registries := Registries(settings, Scratch(tmp_path / "scratch", settings)))

        async def pull(reference, login=None):
            resolved = await registries.resolve(Image(team_id="t", reference=reference, login=login))
            blobs = []
            async with resolved.source.open() as fetch:
                for layer in resolved.layers:
                    with (blob := await fetch(layer)).file:
                        blobs.append(blob.read(0, blob.size))
            return resolved, blobs

        return pull

    yield make
    for registries in opened:
        await registries.close()


@pytest.mark.parametrize("docker", [False, True])
async def test_an_index_gives_this_architectures_image_and_a_reference_that_stays(registry, puller, docker):
    ours, other = replace(SMALL, docker=docker), replace(LARGE, docker=docker, architecture="s390x")
    pull, index = puller(registry.host), oci.Index((other, ours), docker)
    resolved, blobs = await pull(reference := registry.push("multi:v1", index))
    assert resolved.pinned == f"{registry.host}/multi@{index.digest}" and blobs == ours.blobs[1:]
    assert (resolved.config.env, resolved.config.user, resolved.config.cmd) == ({"A": "b=c"}, "7:8", ())

    registry.push("multi:v1", oci.Index((other,), docker))
    assert (await pull(resolved.pinned))[0].digest == resolved.digest
    with pytest.raises(BadImage, match="only for linux/s390x"):
        await pull(reference)
    with pytest.raises(BadImage, match="is for linux/s390x"):
        await pull(registry.push("multi:alone", other))
    with pytest.raises(BadImage, match="has no multi:absent"):
        await pull(f"{registry.host}/multi:absent")


@pytest.mark.parametrize("auth", ["basic", "token"])
async def test_a_private_image_needs_its_login_every_time(tmp_path, puller, auth):
    with Registry(tmp_path / "registry", auth) as private:
        pull, reference = puller(*private.hosts), private.push("secret/app", SMALL)
        resolved, blobs = await pull(reference, LOGIN)
        assert blobs == SMALL.blobs[1:] and PASSWORD not in repr(resolved)
        with pytest.raises(BadImage, match="needs a login"):
            await pull(resolved.pinned)
        with pytest.raises(BadImage, match="login is wrong") as refused:
            await pull(reference, Login(username=USERNAME, password="guessed"))
        assert "guessed" not in str(refused.value)
        if auth == "token":
            assert (await pull(private.push("public/app", SMALL)))[1] == SMALL.blobs[1:]
            with pytest.raises(BadImage, match=f"{private.hosts[1]}, to which .* RAMET_REGISTRIES does not list"):
                await puller(private.host)(reference, LOGIN)


async def test_a_redirect_obeys_the_list_and_never_carries_the_login(front, puller):
    seen, asks = [], False

    def store(request, relay):
        seen.append(request.headers["authorization"])
        return (401, {"www-authenticate": f'Bearer realm="http://{storage}/token"'}, b"") if asks else relay()

    def redirect(request, relay):
        if request.headers["authorization"] != BASIC:
            return 401, {"www-authenticate": 'Basic realm="front"'}, b""
        return (
            (307, {"location": f"http://{storage}{request.path}?sig=x"}, b"") if "/blobs/" in request.path else relay()
        )

    storage, host = front(store), front(redirect)
    reference = f"{host}/app:small"
    for options, cause in [
        ({}, "RAMET_REGISTRIES does not list it"),
        ({"registries": (host, storage)}, "RAMET_PLAIN_HTTP_REGISTRIES does not list it"),
        ({"registries": (host, "*"), "plain_http_registries": (host, storage)}, "not a public one"),
    ]:
        with pytest.raises(BadImage, match=cause):
            await puller(host, **options)(reference, LOGIN)
    assert seen == []
    assert (await puller(host, storage)(reference, LOGIN))[1] == SMALL.blobs[1:]
    asks = True
    with pytest.raises(BadImage, match="refuses"):
        await puller(host, storage)(reference, LOGIN)
    assert seen == [None] * 3


async def test_loopback_is_closed_under_any_spelling_until_it_is_named(front, puller):
    asked = []
    port = front(lambda request, relay: asked.append(request) or relay()).partition(":")[2]
    for name in ("127.0.0.1", "localhost", "127.1", "[::ffff:7f00:1]"):
        with pytest.raises(BadImage, match="not a public one"):
            await puller(f"{name}:{port}", registries="*")(f"{name}:{port}/app:small")
    assert not asked
    assert (await puller(f"localhost:{port}")(f"localhost:{port}/app:small"))[1] == SMALL.blobs[1:]


def test_which_addresses_are_public():
    closed = "0.0.0.0 10.1.2.3 100.64.0.1 168.63.129.16 169.254.169.254 192.168.0.1 224.0.0.1 :: ::1 fe80::1 ff02::1"
    tunnels = "fd00:ec2::254 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:7f00:1::1 ::7f00:1"
    assert [text for text in f"{closed} {tunnels}".split() if is_public(ip_address(text))] == []
    assert all(is_public(ip_address(text)) for text in ("8.8.8.8", "2606:4700::1", "64:ff9b::808:808"))


def test_how_the_list_matches_hosts():
    rules = Rules(Settings(registries="docker.io, *.cdn.example, own.example:5000"))
    allowed = ["https://registry-1.docker.io", "https://auth.docker.io", "https://a.b.cdn.example:443/x"]
    refused = ["https://own.example", "https://evilcdn.example", "https://a.cdn.example:22", "file:///etc/passwd"]
    assert [url for url in allowed + refused if not rules.refusal(httpx.URL(url))] == allowed
    assert rules.is_named("own.example", 5000) and not rules.is_named("a.cdn.example", 443)


async def test_tls_needs_a_trusted_authority_and_is_never_given_up(registry, front, puller, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca")
    host = front(tls=tls)
    with pytest.raises(RegistryUnavailable, match="RAMET_REGISTRY_CA_FILE"):
        await puller(registries=host)(f"{host}/app:small")
    assert (await puller(registries=host, registry_ca_file=tmp_path / "ca")(f"{host}/app:small"))[1] == SMALL.blobs[1:]
    with pytest.raises(RegistryUnavailable, match="RAMET_PLAIN_HTTP_REGISTRIES"):
        await puller(registries=registry.host)(f"{registry.host}/app:small")


async def test_mirrors_take_a_registrys_place_in_order_and_get_no_login(registry, front, puller):
    seen, asked = [], []
    down = front(lambda request, _: seen.append(request.headers["authorization"]) or (503, {}, b""))
    origin = front(lambda request, relay: asked.append(request) or relay())
    registry.push("hub/library/tool:1", SMALL)
    mirrors = f"docker.io={down},docker.io={registry.host}/hub,{origin}={down}"
    pull = puller(down, registry.host, origin, registry_mirrors=mirrors)

    resolved, blobs = await pull("tool:1", LOGIN)
    assert resolved.pinned == f"docker.io/library/tool@{SMALL.digest}" and blobs == SMALL.blobs[1:]
    for reference in ("tool:2", f"{origin}/app:small"):
        with pytest.raises(RegistryUnavailable, match="answers 503"):
            await pull(reference)
    assert not asked
    assert (await pull(f"{origin}/app:small", LOGIN))[1] == SMALL.blobs[1:] and set(seen) == {None}


@pytest.mark.parametrize("has_ranges", [True, False])
async def test_a_broken_download_goes_on(front, puller, has_ranges):
    ranges = []

    def flaky(request, relay):
        if not request.path.endswith(oci.digest_of(LARGE.layers[0].blob)):
            return relay()
        ranges.append(request.headers["range"])
        if not has_ranges:
            del request.headers["range"]
        status, headers, body = relay()
        if len(ranges) == 2:
            return 502, {}, b""
        return status, headers | {"content-length": len(body)}, body[: 3 * MIB] if len(ranges) == 1 else body

    host = front(flaky)
    assert (await puller(host)(f"{host}/app:large"))[1] == LARGE.blobs[1:]
    assert [bool(each) for each in ranges] == [False, True, True]


@pytest.mark.parametrize("change", [lambda body: body[:-1] + b"?", lambda body: body + b" " * 100])
@pytest.mark.parametrize(
    "digest", [SMALL.digest, *map(oci.digest_of, SMALL.blobs)], ids=["manifest", "config", "layer"]
)
async def test_what_does_not_match_its_digest_is_refused(front, puller, digest, change):
    host = front(lambda request, relay: (200, {}, change(relay()[2])) if digest in request.path else relay())
    with pytest.raises(BadImage, match="does not match its digest"):
        await puller(host)(f"{host}/app@{SMALL.digest}")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, {}, b"<html>"), "malformed"),
        ((200, {}, b'{"schemaVersion": 1}'), "schema version 2"),
        ((200, {}, SMALL.manifest.replace(b"image.config", b"helm")), "not a container image"),
        ((200, {}, SMALL.manifest.replace(b"sha256:", b"../../")), "malformed: config.digest"),
        ((200, {}, bytes(9 * MIB)), "over 8 MiB"),
        ((302, {"location": "again"}, b""), "redirects over"),
        ((302, {"location": "file:///etc/passwd"}, b""), "no HTTP address"),
        ((401, {"www-authenticate": "Bearer service=none"}, b""), "no HTTP address"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_nonsense_is_a_bad_image(front, puller, answer, cause):
    host = front(lambda *_: answer)
    with pytest.raises(BadImage, match=cause):
        await puller(host)(f"{host}/app")


async def test_a_429_is_waited_out_or_else_holds_back_later_pulls_of_that_account(front, puller):
    asked, waits = [], ["1"]

    def limited(request, relay):
        asked.append(time.monotonic())
        return (429, {"retry-after": waits.pop()}, b"") if waits else relay()

    pull = puller(host := front(limited))
    await pull(f"{host}/app:small")
    assert asked[1] - asked[0] >= 1
    waits, asked = ["1000"], []
    for _ in range(2):
        with pytest.raises(RegistryRateLimited, match="RAMET_REGISTRY_PATIENCE_S") as limit:
            await pull(f"{host}/app:small")
    assert len(asked) == 1 and limit.value.retry_after_s > 120
    await pull(f"{host}/app:small", LOGIN)
    assert [retry_after_s(text) for text in (formatdate(0, usegmt=True), "9" * 30, "soon")] == [0, 3600, None]


async def test_requests_keep_to_the_limits_on_connections_and_rate(front, puller):
    slots, over, began = threading.Semaphore(2), [], time.monotonic()

    def counting(*_):
        over.append(not slots.acquire(blocking=False))
        time.sleep(0.01)
        slots.release()
        return 404, {}, b""

    pull = puller(host := front(counting), registry_connections=2, registry_requests_per_s=20)
    await asyncio.gather(*(pull(f"{host}/app:{number}") for number in range(40)), return_exceptions=True)
    assert over == [False] * 40 and time.monotonic() - began >= 0.95
