"""The process.Process service."""

import base64
import errno
import signal
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Literal

from pydantic import ConfigDict, Field, ValidationError

from hostagent.envd.call import Call, Json, Proto
from hostagent.envd.ends import end_event
from hostagent.envd.errors import DeadlineExceeded
from hostagent.guest import shells
from hostagent.guest.messages import Channel, Command, Exit, Selector, TerminalSize
from hostagent.guest.streams import NO_SUCH_USER, GuestError, GuestFault, Stream
from ramet.errors import InvalidRequest, NotFound
from ramet.wire import Envs

_OUTPUTS: dict[int, str] = {Channel.STDERR: "stderr", Channel.TERMINAL: "pty"}


class Config(Proto):
    cmd: str = Field(min_length=1)
    args: list[str] = Field(default_factory=list)
    envs: Envs = Field(default_factory=dict)
    cwd: str | None = None


class Size(Proto):
    cols: int = Field(default=0, ge=0, lt=1 << 16)
    rows: int = Field(default=0, ge=0, lt=1 << 16)


class Pty(Proto):
    size: Size = Size()

    @property
    def terminal(self) -> TerminalSize:
        return TerminalSize(self.size.cols, self.size.rows)


class Start(Proto):
    process: Config
    pty: Pty | None = None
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
    pty: bytes = b""

    @property
    def data(self) -> bytes:
        return self.stdin or self.pty


class SendInput(Addressed):
    input: Input


class InputData(Proto):
    input: Input


class InputEvent(Proto):
    start: Addressed | None = None
    data: InputData | None = None
    keepalive: Proto | None = None


class SendSignal(Addressed):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]

    @property
    def number(self) -> int:
        return self.signal if isinstance(self.signal, int) else signal.Signals[self.signal.removeprefix("SIGNAL_")]


class Update(Addressed):
    pty: Pty | None = None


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
        if error.number == errno.ENOTTY:
            raise InvalidRequest(f"The process with {name} has no terminal to resize.") from None
        if (error.number, error.subject) == (errno.EINVAL, "terminal"):
            raise InvalidRequest(f"The process with {name} has a terminal, whose input ends with Ctrl+D.") from None
        raise


async def _events(
    call: Call, stream: Stream, pid: int, heard: Callable[[int, bytes], None], *, until_deadline: bool
) -> AsyncGenerator[Json]:
    """All but the end."""
    yield {"event": {"start": {"pid": pid}}}
    async for output in call.listen(stream, until_deadline=until_deadline):
        if output is None:
            yield {"event": {"keepalive": {}}}
        else:
            heard(*output)
            yield {"event": {"data": {_OUTPUTS.get(output[0], "stdout"): base64.b64encode(output[1]).decode()}}}


async def _spawn(call: Call, command: Command) -> Stream:
    try:
        return await shells.spawn(call.guest, command)
    except GuestError as error:
        if error.number == NO_SUCH_USER or isinstance(error, GuestFault):
            raise
        kind = GuestError if error.number in (errno.ENOMEM, errno.EAGAIN, errno.EMFILE) else InvalidRequest
        raise kind(f"Cannot start the command: {error}.") from None


async def start(call: Call) -> AsyncGenerator[Json]:
    request = await call.only_message(Start)
    config = request.process
    command = Command(
        arguments=[config.cmd, *config.args],
        user=call.user,
        envs=call.sandbox.workload.environment | config.envs,
        cwd=call.path(config.cwd or ""),
        stdin=request.stdin,
        # The call's deadline is the process's lifetime, whether or not anybody is still listening.
        timeout_ms=call.timeout_ms,
        tag=request.tag,
        note=config.model_dump_json(exclude_none=True),
        terminal=request.pty.terminal if request.pty else None,
        max_backlog_bytes=call.limits.missed_output_kb << 10,
    )
    trail, envs = call.sandbox.trail, call.sandbox.workload.envs
    noting = trail.command(command, envs, config.envs, call.limits.audit_output_kb << 10)
    with noting as record, await _spawn(call, command) as stream:
        trail.started(record, pid := (await stream.info()).u32())
        call.sandbox.log.add("info", f"Process {pid} ({config.cmd}) started")
        async for event in _events(call, stream, pid, record.heard, until_deadline=False):
            yield event
        end = record.end = Exit.decode(await stream.result())
    if end.timed_out:
        raise DeadlineExceeded(f"The command was killed after its timeout of {command.timeout_ms / 1000:g} s")
    yield end_event(end)


async def connect(call: Call) -> AsyncGenerator[Json]:
    selector = (await call.only_message(Addressed)).selector
    with _naming(selector), call.guest.attach(selector) as stream:
        pid = (await stream.info()).u32()
        async for event in _events(
            call, stream, pid, partial(call.sandbox.trail.heard_again, pid), until_deadline=True
        ):
            yield event
        yield end_event(Exit.decode(await stream.result()))


async def update(call: Call) -> Json:
    request = await call.message(Update)
    if request.pty:
        with _naming(request.selector):
            await call.guest.resize(request.selector, request.pty.terminal)
    return {}


async def list_processes(call: Call) -> Json:
    await call.message(Proto)
    listed = []
    for process in reversed(await call.guest.processes(call.limits.max_listing_mb << 20)):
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
    with call.noted("signal", pid=request.process.pid, signal=int(request.number)), _naming(request.selector):
        await call.guest.signal(request.selector, request.number)
    return {}


async def close_stdin(call: Call) -> Json:
    request = await call.message(Addressed)
    with _naming(request.selector):
        await call.guest.close_stdin(request.selector)
    return {}
