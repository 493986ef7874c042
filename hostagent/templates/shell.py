"""What builds and boots do in a guest: running a user's command line, and reading and writing small files."""

import errno
import json
from collections.abc import Callable

from hostagent.guest import shells
from hostagent.guest.client import Guest
from hostagent.guest.messages import Command, Entry, Exit
from hostagent.guest.streams import GuestError, Stream
from hostagent.snapshots.manifest import Workload

MAX_LINE_BYTES = 4096
ENDING_BYTES = 2048
MAX_FILE_BYTES = 4 << 20

Log = Callable[[str], None]
"""Takes one or more whole lines."""


async def spawn(guest: Guest, line: str, workload: Workload) -> Stream:
    """As the SDK runs a command, so that a step sees what a sandbox's commands will."""
    arguments = ["/bin/bash", "-l", "-c", line]
    # What `commands.list()` shows of it.
    note = json.dumps({"cmd": arguments[0], "args": arguments[1:]})
    command = Command(arguments, workload.user, workload.environment, workload.workdir, note=note)
    return await shells.spawn(guest, command)


def abridged(text: str, length: int = 200) -> str:
    return text if len(text) <= length else text[:length] + "..."


def describe(end: Exit) -> str:
    status = f"killed by signal {end.signal}" if end.code is None else f"exit status {end.code}"
    return f"{status}, for lack of memory (raise memory_mb)" if end.out_of_memory else status


class Output:
    """Passes a command's output to a log, and keeps its end for an error message."""

    def __init__(self, log: Log | None = None) -> None:
        self._log = log
        self._end = b""

    @property
    def ending(self) -> str:
        """To follow a sentence. Empty if there was no output."""
        text = self._end.decode(errors="replace").replace("\0", "").strip()
        return text and f" Its output ended:\n{text}"

    def _pass_on(self, lines: bytes) -> None:
        if lines and self._log:
            self._log(lines.decode(errors="replace"))

    async def follow(self, stream: Stream) -> Exit:
        unfinished = [b"", b""]
        try:
            while (read := await stream.read()) is not None:
                is_error, data = read[0] == 2, read[1]
                self._end = (self._end + data)[-ENDING_BYTES:]
                lines, _, rest = (unfinished[is_error] + data).rpartition(b"\n")
                self._pass_on(lines)
                if len(rest) > MAX_LINE_BYTES:
                    self._pass_on(rest)
                    rest = b""
                unfinished[is_error] = rest
        finally:
            for rest in unfinished:
                self._pass_on(rest)
        return Exit.decode(await stream.result())


async def find(guest: Guest, path: str) -> Entry | None:
    try:
        return await guest.stat("root", path)
    except GuestError as error:
        if error.number in (errno.ENOENT, errno.ENOTDIR):
            return None
        raise


async def read_bytes(guest: Guest, path: str) -> bytes | None:
    """None if there is no such file."""
    content = bytearray()
    try:
        with guest.read_file("root", path) as stream:
            async for chunk in stream.chunks():
                content += chunk
                if len(content) > MAX_FILE_BYTES:
                    raise GuestError.about(path, errno.EFBIG)
    except GuestError as error:
        if error.number == errno.ENOENT:
            return None
        raise
    return bytes(content)


async def write_bytes(guest: Guest, path: str, content: bytes, owner: str = "root") -> None:
    with guest.write_file(owner, path) as file:
        await file.write(content)
        await file.finish()
