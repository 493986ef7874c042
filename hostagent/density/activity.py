"""Whether a sandbox is at work, and how much it may have put in caches."""

import time

from hostagent.density.usage import Usage

IDLE_CORES = 0.03
"""An emulator takes a third of this for a guest that does nothing."""


class Activity:
    def __init__(self) -> None:
        self._usage: Usage | None = None
        self._looked_at = self._busy_at = self._asked_at = time.monotonic()
        self.is_busy = False
        """Between the last two looks."""
        self.moved_bytes = 0
        """Only ever grows, even if the sandbox gets a new VM."""

    def note(self, usage: Usage) -> None:
        now, before = time.monotonic(), self._usage
        if before and before.pid == usage.pid:
            self.is_busy = usage.cpu_s - before.cpu_s > IDLE_CORES * (now - self._looked_at)
            self.moved_bytes += max(0, usage.moved_bytes - before.moved_bytes)
            self._busy_at = now if self.is_busy else self._busy_at
        else:  # Its start used the CPU, which says nothing of its workload.
            self.is_busy, self._busy_at = False, now
            self.moved_bytes += usage.moved_bytes
        self._usage, self._looked_at = usage, now

    def note_request(self) -> None:
        self._asked_at = time.monotonic()

    @property
    def idle_s(self) -> float:
        """For how long it is known to have had neither work nor a request."""
        return max(0, self._looked_at - max(self._busy_at, self._asked_at))
