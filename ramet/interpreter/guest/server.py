"""The HTTP API. It checks no token: the gateway in front of the sandbox does."""

import json
import re
import select
import socketserver
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from . import PORT
from .contexts import Contexts
from .kernels import Refusal


def _text(body: dict[str, Any], name: str) -> str:
    value = body.get(name)
    if value is not None and not isinstance(value, str):
        raise Refusal(400, f"{name} must be a string.")
    return value or ""


def _envs(body: dict[str, Any]) -> dict[str, str]:
    envs = body.get("env_vars") or {}
    if not isinstance(envs, dict) or not all(
        re.fullmatch(r"[^=\0]+", name) and isinstance(value, str) and "\0" not in value for name, value in envs.items()
    ):
        raise Refusal(400, "env_vars must map names without '=' to strings.")
    return envs


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    contexts: Contexts

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _read_body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", "").lower():
            return self.rfile.read(max(0, int(self.headers.get("content-length", 0))))
        parts = []
        while (size := int(self.rfile.readline().partition(b";")[0], 16)) > 0:
            parts.append(self.rfile.read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(parts)

    def _body(self) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(body := json.loads(self._read_body() or b"{}"), dict):
                return body
        self.close_connection = True
        raise Refusal(400, "The body must be a JSON object.")

    def _answer(self, status: int, content: bytes, content_type: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _client_has_left(self) -> bool:
        poller = select.poll()
        poller.register(self.connection, select.POLLRDHUP)
        return bool(poller.poll(0))

    def _execute(self, body: dict[str, Any]) -> None:
        if "code" not in body or (body.get("context_id") and body.get("language")):
            raise Refusal(400, "Give code, and at most one of context_id and language.")
        code, envs, name = _text(body, "code"), _envs(body), _text(body, "context_id")
        context = self.contexts.find(name) if name else self.contexts.default(_text(body, "language"))
        context.kind.check(code, envs)
        self.send_response(200)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        # No keepalives: the SDK's timeout is the time for which it hears nothing.
        with closing(context.execute(code, envs, self._client_has_left)) as events:
            for event in events:
                line = json.dumps(event).encode() + b"\n"
                self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")

    def _manage(self, path: str, body: dict[str, Any]) -> object:
        match self.command, path.split("/")[1:]:
            case "GET", ["health"]:
                return "OK"
            case "GET", ["contexts"]:
                return [context.view for context in self.contexts.all()]
            case "POST", ["contexts"]:
                return self.contexts.create(_text(body, "language"), _text(body, "cwd")).view
            case "POST", ["contexts", name, "restart"]:
                self.contexts.find(name).restart()
            case "DELETE", ["contexts", name]:
                self.contexts.remove(name)
            case _:
                raise Refusal(404, f"The code interpreter has no route {self.command} {path}.")
        return None

    def _serve(self) -> None:
        # As it was sent: `self.path` has lost leading slashes, and the gateway guards /execute by that very name.
        path = self.requestline.split()[1].partition("?")[0]
        try:
            body = self._body()
            if (self.command, path) == ("POST", "/execute"):
                self._execute(body)
            else:
                self._answer(200, json.dumps(self._manage(path, body)).encode())
        except Refusal as refusal:
            self._answer(refusal.status, str(refusal).encode(errors="replace"), "text/plain; charset=utf-8")
        except ConnectionError:
            self.close_connection = True

    do_GET = do_POST = do_DELETE = _serve


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


def main() -> None:
    Handler.contexts = Contexts()
    # The port opens once this is ready, so every sandbox of the template starts with it in memory.
    Handler.contexts.default("python").warm_up()
    with Server(("0.0.0.0", PORT), Handler) as server:
        server.serve_forever(poll_interval=3600)


if __name__ == "__main__":
    main()
