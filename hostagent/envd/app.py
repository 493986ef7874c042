"""Routes a sandbox's HTTP traffic: checks its token, and frames what the services return."""

import asyncio
import hmac
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from hostagent.agent import HostAgent
from hostagent.envd import filesystem, process, transfer
from hostagent.envd.call import END_OF_STREAM, Call, Json, envelope
from hostagent.envd.errors import Verdict, judge
from ramet.errors import RametError, Unauthenticated, Unsupported
from ramet.tasks import log_failure
from ramet.wire import SANDBOX_ID_HEADER

ENVD_PORT = "49983"
_STREAM_TYPE = "application/connect+json"

_UNARY: dict[str, Callable[[Call], Awaitable[Json]]] = {
    "/process.Process/List": process.list_processes,
    "/process.Process/SendInput": process.send_input,
    "/process.Process/SendSignal": process.send_signal,
    "/process.Process/CloseStdin": process.close_stdin,
    "/filesystem.Filesystem/Stat": filesystem.stat_path,
    "/filesystem.Filesystem/ListDir": filesystem.list_directory,
    "/filesystem.Filesystem/MakeDir": filesystem.make_directory,
    "/filesystem.Filesystem/Move": filesystem.move,
    "/filesystem.Filesystem/Remove": filesystem.remove,
}
_STREAMING: dict[str, Callable[[Call], AsyncGenerator[Json]]] = {
    "/process.Process/Start": process.start,
    "/process.Process/Connect": process.connect,
    "/process.Process/StreamInput": process.stream_input,
}
_NOT_BUILT = {"Update": "terminals (pty)", "Watch": "watching directories (watch_dir)"}


class _Exchange:
    """One request and its response. The work is cancelled if the client hangs up while waiting for it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._task = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None
        self.hung_up = self.started = False
        self.request = Request(scope, self._receive_body)
        # A trailing slash on E2B_SANDBOX_URL doubles the first one.
        self.path = "/" + scope["path"].lstrip("/")
        self.is_stream = self.request.headers.get("content-type", "").startswith(_STREAM_TYPE)

    async def _receive_body(self) -> Message:
        message = await self._receive()
        if not message.get("more_body") and self._watcher is None:
            self._watcher = asyncio.create_task(self._watch())
        return message

    async def _watch(self) -> None:
        await self._receive()
        self.hung_up = True
        if self._task:
            self._task.cancel()

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def respond(self, response: Response) -> None:
        self.stop_watching()
        await response(self._scope, self._receive, self._send)

    async def write(self, content_type: str, data: bytes, *, last: bool = False) -> None:
        if last:
            self.stop_watching()
        if not self.started:
            self.started = True
            headers = [(b"content-type", content_type.encode())]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def fail(self, verdict: Verdict) -> None:
        if self.is_stream:
            error = {"error": {"code": verdict.code, "message": verdict.message}}
            await self.write(_STREAM_TYPE, envelope(error, END_OF_STREAM), last=True)
        elif not self.started:  # A download that is left unfinished is cut off, which the client notices.
            is_rpc = self.path.startswith(("/process.", "/filesystem.")) and verdict.status != 502
            body = {"code": verdict.code if is_rpc else verdict.status, "message": verdict.message}
            await self.respond(JSONResponse(body, verdict.status))


class SandboxProtocol:
    def __init__(self, agent: HostAgent) -> None:
        self._agent = agent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send)
        try:
            await self._serve(exchange)
        except asyncio.CancelledError:
            if not exchange.hung_up:
                raise
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, RametError):
                log_failure("a sandbox request", error, path=exchange.path)
            await exchange.fail(judge(error))
        finally:
            exchange.stop_watching()

    async def _serve(self, exchange: _Exchange) -> None:
        request, path = exchange.request, exchange.path
        run = self._agent.runs.find(request.headers[SANDBOX_ID_HEADER])
        if request.headers.get("e2b-sandbox-port", ENVD_PORT) != ENVD_PORT:
            raise Unsupported.feature("reaching a sandbox's ports (get_host)")
        if path == "/health" and not run.sandbox.gone:
            return await exchange.respond(Response(status_code=204))
        token = request.headers.get("x-access-token", "")
        if path != "/health" and not hmac.compare_digest(token.encode(), run.access_token.encode()):
            raise Unauthenticated("The sandbox's access token (X-Access-Token) is missing or wrong.")
        run.sandbox.check_running()
        call = Call(request, run.sandbox)
        if request.method == "POST" and path in _UNARY:
            return await exchange.respond(JSONResponse(await _UNARY[path](call)))
        if request.method == "POST" and path in _STREAMING:
            async with aclosing(_STREAMING[path](call)) as messages:
                async for message in messages:
                    await exchange.write(_STREAM_TYPE, envelope(message))
            return await exchange.write(_STREAM_TYPE, envelope({}, END_OF_STREAM), last=True)
        if (request.method, path) == ("POST", "/files"):
            return await exchange.respond(JSONResponse(await transfer.upload(call)))
        if (request.method, path) == ("GET", "/files"):
            async for _ in request.stream():
                pass
            async with aclosing(transfer.download(call)) as chunks:
                async for chunk in chunks:
                    await exchange.write("application/octet-stream", chunk)
            return await exchange.write("", b"", last=True)
        features = [feature for word, feature in _NOT_BUILT.items() if word in path]
        raise Unsupported.feature(features[0] if features else f"{request.method} {path}")
