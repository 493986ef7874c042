"""How a command ended, in the words of E2B's end event and of the sandbox's log."""

import signal
from contextlib import suppress

from hostagent.envd.call import Json
from hostagent.envd.errors import DeadlineExceeded, OutOfMemory
from hostagent.guest.messages import Exit
from hostagent.guest.target import Target
from ramet.wire import Level


def _status(end: Exit) -> str:
    if end.code is not None:
        return f"exit status {end.code}"
    with suppress(ValueError):
        return f"signal: {str(signal.strsignal(end.signal or 0)).lower()}"
    return f"signal {end.signal}"


def _cause(end: Exit) -> str:
    if end.timed_out:
        return DeadlineExceeded(f"{_status(end)}: the command ran past its timeout").tagged
    if end.out_of_memory:
        return OutOfMemory(f"{_status(end)}: the sandbox ran out of memory").tagged
    return _status(end)


def end_event(end: Exit) -> Json:
    code = -1 if end.code is None else end.code
    event = {"exitCode": code, "exited": end.code is not None, "status": _status(end)}
    return {"event": {"end": event | ({"error": _cause(end)} if code else {})}}


def note_end(sandbox: Target, pid: int, program: str, end: Exit) -> None:
    level: Level = "warn" if end.timed_out or end.out_of_memory else "info"
    sandbox.log.add(level, f"Process {pid} ({program}) ended: {_cause(end)}")
    sandbox.trail.ended(pid, end)
