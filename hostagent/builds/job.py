"""What can be seen of one build from outside: its state and its log."""

import asyncio
import time
from contextlib import suppress
from typing import Literal

from hostagent.templates.shell import MAX_LINE_BYTES, abridged
from ramet.build_wire import BuildFailure, BuildStatus
from ramet.errors import RametError, SandboxGone
from ramet.wire import Level, LogLine, Resources

PAGE_ENTRIES = 1000
ENTRY_OVERHEAD_BYTES = 100


class Job:
    def __init__(self, log_kb: int) -> None:
        self.submitted_at = time.monotonic()
        self.ended_at: float | None = None
        self.step = "base"
        self.pinned: str | None = None
        self._state: Literal["waiting", "building", "ready", "error"] = "waiting"
        self._failure: BuildFailure | None = None
        self._resources: Resources | None = None
        self._entries: list[tuple[int, Level, str]] = []
        self._log_kb, self._output_room = log_kb, log_kb * 1024
        self._news = asyncio.Event()

    @property
    def is_waiting(self) -> bool:
        return self._state == "waiting"

    def _announce(self) -> None:
        news, self._news = self._news, asyncio.Event()
        news.set()

    def log(self, message: str, level: Level = "info") -> None:
        """For Ramet's own lines, of which there are only a few for each step."""
        self._entries.append((time.time_ns() // 1000, level, abridged(message, 2 * MAX_LINE_BYTES)))
        self._announce()

    def output(self, lines: str) -> None:
        """For what a guest or an image causes, of which there may be no end."""
        for line in lines.split("\n") if self._output_room > 0 else ():
            # Of a progress bar, only what a terminal would be left showing.
            shown = line.rstrip().rpartition("\r")[2].replace("\0", "")[:MAX_LINE_BYTES]
            if shown:
                self.log(shown)
                self._output_room -= len(shown) + ENTRY_OVERHEAD_BYTES
            if self._output_room <= 0:
                self.log(f"Further output is left out: RAMET_BUILD_LOG_KB is {self._log_kb}.", "warn")
                return

    def begin(self) -> None:
        self._state = "building"
        self._announce()

    def succeed(self, resources: Resources) -> None:
        self._state, self._resources, self.ended_at = "ready", resources, time.monotonic()
        self.log(f"The template is ready after {self.ended_at - self.submitted_at:.1f} s.")

    def fail(self, error: RametError) -> None:
        cause = f"The build's VM is gone: {error}." if isinstance(error, SandboxGone) else str(error)
        message = f"Step {self.step}: {cause}"
        self._failure = BuildFailure(message=message, step=self.step, error_code=error.code, blame=error.blame)
        self._state, self.ended_at = "error", time.monotonic()
        self.log(message.partition("\n")[0].removesuffix(" Its output ended:"), "error")

    async def status(self, offset: int, wait_s: float) -> BuildStatus:
        if offset >= len(self._entries) and self.ended_at is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), wait_s)
        page = self._entries[offset : offset + PAGE_ENTRIES]
        logs = [LogLine(at=at, level=level, message=message) for at, level, message in page]
        if offset + PAGE_ENTRIES < len(self._entries):
            return BuildStatus(state="building", logs=logs, pinned=self.pinned)
        return BuildStatus(
            state=self._state, logs=logs, failure=self._failure, resources=self._resources, pinned=self.pinned
        )
