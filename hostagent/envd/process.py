"""The process.Process service."""

import asyncio
import base64
import errno
import signal
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from hostagent.envd.call import Call, Json, Proto
from hostagent.envd.errors import DeadlineExceeded
from hostagent.guest.client import Command, Exit, Selector
from hostagent.guest.streams import NO_SUCH_USER, GuestError, Stream
from ramet.errors import InvalidRequest, NotFound, RametError, Unsupported
from ramet.wire import Envs

DEFAULT_KEEPALIVE_S = 90
_SIGNALS = {"SIGNAL_SIGKILL": signal.SIGKILL, "SIGNAL_SIGTERM": signal.SIGTERM}


class Config(Proto):
    cmd: str = Field(min_length=1)
    args: list[str] = Field(default_factory=list)
    envs: Envs = Field(default_factory=dict)
    cwd: str | None = None


class Start(Proto):
    process: Config
    pty: Any = None
    tag: str = ""
    stdin: bool = True


class Which(Proto):
    pid: int = Field(default=0, ge=0, lt=1 << 32)
    tag: str = ""


class Addressed(Proto):
    process: Which

    @property
    def selector(self) -> Selector:
        return Selector(self.process.pid, self.process.tag)


class Input(Proto):
    model_config = ConfigDict(val_json_bytes="base64")
    stdin: bytes = b""
    pty: Any = None

    @property
    def data(self) -> bytes:
        if self.pty is not None:
            raise Unsupported.feature("terminals (pty)")
        return self.stdin


class SendInput(Addressed):
    input: Input


class InputData(Proto):
    input: Input


class InputEvent(Proto):
    start: Addressed | None = None
    data: InputData | None = None
    keepalive: Proto | None = None


class SendSignal(Addressed):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


@contextmanager
def _naming(selector: Selector) -> Iterator[None]:
    name = f"tag {selector.tag}" if selector.tag else f"pid {selector.pid}"
    try:
        yield
    except GuestError as error:
        if error.number == errno.ESRCH:
            raise NotFound(f"There is no running process with {name}.") from None
        if error.number == errno.EPIPE:
            raise InvalidRequest(f"The process with {name} has no open stdin. Start it with stdin=True.") from None
        raise


def _end_event(end: Exit) -> Json:
    if end.code is not None:
        code, status = end.code, f"exit status {end.code}"
    else:
        code, status = -1, f"signal {end.signal}"
        with suppress(ValueError):
            status = f"signal: {str(signal.strsignal(end.signal or 0)).lower()}"
    return {"exitCode": code, "exited": end.code is not None, "status": status} | ({"error": status} if code else {})


async def _events(call: Call, stream: Stream) -> AsyncGenerator[Json]:
    """All but the end."""
    keepalive_s = max(1, call.number("keepalive-ping-interval", DEFAULT_KEEPALIVE_S))
    yield {"event": {"start": {"pid": (await stream.info()).u32()}}}
    while True:
        try:
            async with asyncio.timeout(keepalive_s):
                output = await stream.read()
        except TimeoutError:
            yield {"event": {"keepalive": {}}}
            continue
        if output is None:
            return
        yield {"event": {"data": {"stderr" if output[0] == 2 else "stdout": base64.b64encode(output[1]).decode()}}}


async def start(call: Call) -> AsyncGenerator[Json]:
    request = await call.only_message(Start)
    if request.pty is not None:
        raise Unsupported.feature("terminals (pty)")
    config = request.process
    command = Command(
        arguments=[config.cmd, *config.args],
        user=call.user,
        envs=call.sandbox.workload.environment | config.envs,
        cwd=call.path(config.cwd or ""),
        stdin=request.stdin,
        # The call's deadline is the process's lifetime, whether or not anybody is still listening.
        timeout_ms=call.number("connect-timeout-ms", 0),
        tag=request.tag,
        note=config.model_dump_json(exclude_none=True),
    )
    with call.guest.spawn(command) as stream:
        try:
            await stream.info()
        except GuestError as error:
            kind = RametError if error.number in (errno.ENOMEM, errno.EAGAIN, errno.EMFILE) else InvalidRequest
            raise (error if error.number == NO_SUCH_USER else kind(f"Cannot start the command: {error}.")) from None
        async for event in _events(call, stream):
            yield event
        end = Exit.decode(await stream.result())
    if end.timed_out:
        raise DeadlineExceeded(f"The command was killed after its timeout of {command.timeout_ms / 1000:g} s")
    yield {"event": {"end": _end_event(end)}}


async def connect(call: Call) -> AsyncGenerator[Json]:
    selector = (await call.only_message(Addressed)).selector
    with _naming(selector), call.guest.attach(selector) as stream:
        async for event in _events(call, stream):
            yield event
        yield {"event": {"end": _end_event(Exit.decode(await stream.result()))}}


async def list_processes(call: Call) -> Json:
    await call.message(Proto)
    listed = []
    for process in reversed(await call.guest.processes()):
        entry: Json = {"pid": process.pid} | ({"tag": process.tag} if process.tag else {})
        with suppress(ValidationError):  # The note has been in the guest's hands.
            entry["config"] = Config.model_validate_json(process.note).model_dump(exclude_none=True)
        listed.append(entry)
    return {"processes": listed}


async def send_input(call: Call) -> Json:
    request = await call.message(SendInput)
    with _naming(request.selector), call.guest.stdin(request.selector) as stdin:
        await stdin.write(request.input.data)
        await stdin.finish()
    return {}


async def stream_input(call: Call) -> AsyncGenerator[Json]:
    with ExitStack() as stack:
        stdin: Stream | None = None
        async for event in call.messages(InputEvent):
            if event.start and stdin is None:
                stack.enter_context(_naming(event.start.selector))
                stdin = stack.enter_context(call.guest.stdin(event.start.selector))
            elif event.data and stdin:
                await stdin.write(event.data.input.data)
            elif event.keepalive is None:
                raise InvalidRequest("An input stream is one start event and then data.")
        if stdin:
            await stdin.finish()
    yield {}


async def send_signal(call: Call) -> Json:
    request = await call.message(SendSignal)
    with _naming(request.selector):
        await call.guest.signal(request.selector, _SIGNALS[request.signal])
    return {}


async def close_stdin(call: Call) -> Json:
    request = await call.message(Addressed)
    with _naming(request.selector):
        await call.guest.close_stdin(request.selector)
    return {}
