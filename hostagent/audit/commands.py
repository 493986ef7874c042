"""One command's record, from its start to its end."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from hostagent.audit.redaction import MARGIN_BYTES, Redactor
from hostagent.guest.messages import Channel, Exit

MAX_ARGV_BYTES = 16 * 1024
MAX_NAME_BYTES = 1024
RUNNING_AFTER_S = 1

Detail = dict[str, Any]
Note = Callable[[str, Detail, float | None], None]
"""Takes the kind, the detail, and the milliseconds that it took."""


class Excerpt:
    """The beginning and the end of an output."""

    def __init__(self, most_bytes: int) -> None:
        self._half, self._kept = most_bytes // 2, most_bytes // 2 + MARGIN_BYTES
        self._head = self._tail = b""
        self.size = 0

    def add(self, data: bytes) -> None:
        room = self._kept - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[max(room, len(data) - self._kept) :])[-self._kept :]
        self.size += len(data)

    def text(self, redactor: Redactor) -> str:
        data, half = self._head + self._tail, self._half
        if self.size <= 2 * half:
            return redactor.part(data, 0, len(data))
        gap = f"\n[... {self.size - 2 * half} bytes ...]\n"
        return redactor.part(data, 0, half) + gap + redactor.part(data, len(data) - half, len(data))


def outcome(end: Exit) -> Detail:
    causes = {"signal": end.signal, "timed_out": end.timed_out, "out_of_memory": end.out_of_memory}
    return {"exit_code": end.code} | {name: value for name, value in causes.items() if value}


class CommandRecord:
    """A command gets one event, at its end. One that takes long gets another meanwhile, in case it never ends."""

    def __init__(
        self, note: Note, redactor: Redactor, argv: Sequence[str], user: str, cwd: str, is_terminal: bool, kept: int
    ) -> None:
        self._note, self._redactor, self._began = note, redactor, time.perf_counter()
        words = redactor.text("\0".join(argv), MAX_ARGV_BYTES).split("\0")
        self._detail: Detail = {"argv": words, "user": user[:MAX_NAME_BYTES]}
        self._detail |= {"cwd": redactor.text(cwd, MAX_NAME_BYTES)} if cwd else {}
        self._detail |= {"terminal": True} if is_terminal else {}
        self._outputs = {Channel.STDOUT: Excerpt(kept), Channel.STDERR: Excerpt(kept)}
        self._keeps_output = kept > 0
        self._timer: asyncio.TimerHandle | None = None
        self.pid: int | None = None
        self.end: Exit | None = None
        self.is_listened_to = True

    def started(self, pid: int) -> None:
        self.pid = self._detail["pid"] = pid
        self._timer = asyncio.get_running_loop().call_later(RUNNING_AFTER_S, self._note_running)

    def _note_running(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._note("command_running", self._detail.copy(), None)

    def heard(self, channel: int, data: bytes) -> None:
        """Not from a terminal, which echoes what is typed."""
        if channel != Channel.TERMINAL:
            self._outputs[Channel.STDERR if channel == Channel.STDERR else Channel.STDOUT].add(data)

    def left(self) -> None:
        """Its client has hung up, and it runs on."""
        self._note_running()
        self.is_listened_to, self._detail["detached"] = False, True

    def finish(self, error: str | None = None) -> None:
        if self._timer:
            self._timer.cancel()
        detail = self._detail | (outcome(self.end) if self.end else {})
        if error and not self.end:
            detail["error"] = self._redactor.text(error, MAX_NAME_BYTES)
        for channel, output in self._outputs.items():
            if output.size:
                detail[f"{channel.name.lower()}_bytes"] = output.size
                detail |= {channel.name.lower(): output.text(self._redactor)} if self._keeps_output else {}
        self._note("command", detail, (time.perf_counter() - self._began) * 1000)
