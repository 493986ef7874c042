"""Routes a sandbox's HTTP traffic: checks its credential, and frames what the services return."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from hostagent.envd import access, filesystem, process, watches
from hostagent.envd.call import END_OF_STREAM, Call, Json, envelope
from hostagent.envd.download import Head, download
from hostagent.envd.ends import note_end
from hostagent.envd.errors import Verdict, judge
from hostagent.envd.upload import upload
from hostagent.guest.target import Target
from ramet.errors import RametError, Unsupported, explain
from ramet.settings.protocol import ProtocolSettings
from ramet.tasks import log_failure
from ramet.telemetry.context import note_error

DRAIN_S = 1
_STREAM_TYPE = "application/connect+json"

_UNARY: dict[str, Callable[[Call], Awaitable[Json]]] = {
    "/process.Process/List": process.list_processes,
    "/process.Process/SendInput": process.send_input,
    "/process.Process/SendSignal": process.send_signal,
    "/process.Process/CloseStdin": process.close_stdin,
    "/process.Process/Update": process.update,
    "/filesystem.Filesystem/Stat": filesystem.stat_path,
    "/filesystem.Filesystem/ListDir": filesystem.list_directory,
    "/filesystem.Filesystem/MakeDir": filesystem.make_directory,
    "/filesystem.Filesystem/Move": filesystem.move,
    "/filesystem.Filesystem/Remove": filesystem.remove,
    "/filesystem.Filesystem/CreateWatcher": watches.create_watcher,
    "/filesystem.Filesystem/GetWatcherEvents": watches.get_events,
    "/filesystem.Filesystem/RemoveWatcher": watches.remove_watcher,
}
_STREAMING: dict[str, Callable[[Call], AsyncGenerator[Json]]] = {
    "/process.Process/Start": process.start,
    "/process.Process/Connect": process.connect,
    "/process.Process/StreamInput": process.stream_input,
    "/filesystem.Filesystem/WatchDir": watches.watch_directory,
}


class _Exchange:
    """One request and its response. The work is cancelled if the client hangs up while waiting for it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._task = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None
        self.hung_up = self.started = self.admitted = False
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

    async def begin(self, head: Head) -> None:
        self.started = True
        headers = [(name.encode(), value.encode()) for name, value in head.headers.items()]
        await self._send({"type": "http.response.start", "status": head.status, "headers": headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """With no head sent yet, the response is a Connect stream."""
        if last:
            self.stop_watching()
        if not self.started:
            await self.begin(Head(200, {"content-type": _STREAM_TYPE}))
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _drain(self) -> None:
        """The Python SDK drops the connection, and may lose the error, if that comes while it is still sending."""
        self.stop_watching()
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                while self._watcher is None and (await self._receive()).get("more_body"):
                    pass

    async def fail(self, verdict: Verdict) -> None:
        if self.admitted:
            await self._drain()
        if self.is_stream:
            error = {"error": {"code": verdict.code, "message": verdict.message}}
            await self.write(envelope(error, END_OF_STREAM), last=True)
        elif not self.started:  # A download that is left unfinished is cut off, which the client notices.
            is_rpc = self.path.startswith(("/process.", "/filesystem.")) and verdict.status != 502
            body = {"code": verdict.code if is_rpc else verdict.status, "message": verdict.message}
            await self.respond(JSONResponse(body, verdict.status, verdict.headers))


class SandboxProtocol:
    def __init__(self, find: Callable[[Request], tuple[Target, str]], limits: ProtocolSettings) -> None:
        """`find` gives a request's sandbox, and that one's access token."""
        self._find, self._limits = find, limits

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
            note_error(explain(error))
            await exchange.fail(judge(error))
        finally:
            exchange.stop_watching()

    async def _serve(self, exchange: _Exchange) -> None:
        request, path = exchange.request, exchange.path
        sandbox, access_token = self._find(request)
        if path == "/health" and not sandbox.gone:
            return await exchange.respond(Response(status_code=204))
        signed = path != "/health" and access.admit(access_token, request, path)
        exchange.admitted = True
        sandbox.check_running()
        sandbox.tell_of_rewind()
        sandbox.guest.on_exit = partial(note_end, sandbox)
        call = Call(request, sandbox, self._limits)
        await call.choose_user(signed=signed)
        if request.method == "POST" and path in _UNARY:
            return await exchange.respond(JSONResponse(await _UNARY[path](call)))
        if request.method == "POST" and path in _STREAMING:
            async with aclosing(_STREAMING[path](call)) as messages:
                async for message in messages:
                    await exchange.write(envelope(message))
            return await exchange.write(envelope({}, END_OF_STREAM), last=True)
        if (request.method, path) == ("POST", "/files"):
            return await exchange.respond(JSONResponse(await upload(call)))
        if request.method in ("GET", "HEAD") and path == "/files":
            async for _ in request.stream():
                pass
            async with aclosing(download(call)) as parts:
                async for part in parts:
                    await (exchange.begin(part) if isinstance(part, Head) else exchange.write(part))
            return await exchange.write(b"", last=True)
        raise Unsupported.feature(f"{request.method} {path}")
