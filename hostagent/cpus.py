"""How busy the CPUs are that this process may use."""

import os
import time
from pathlib import Path

SHORTEST_SAMPLE_S = 0.5


def _cpu_ticks(cpus: set[int]) -> tuple[int, int]:
    """Idle ones, and all. The columns after the eighth, for guests, are part of the first two."""
    idle = total = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, _, columns = line.partition(" ")
        if name.startswith("cpu") and name != "cpu" and int(name[3:]) in cpus:
            ticks = [int(column) for column in columns.split()[:8]]
            idle, total = idle + ticks[3] + ticks[4], total + sum(ticks)
    return idle, total


class IdleCpus:
    def __init__(self) -> None:
        self._cpus = cpus = os.sched_getaffinity(0)
        self.count, self._idle = len(cpus), float(len(cpus))
        self._at, self._ticks = time.monotonic(), _cpu_ticks(cpus)

    def lately(self) -> float:
        """The mean between the last two looks."""
        if time.monotonic() - self._at >= SHORTEST_SAMPLE_S:
            before, self._ticks, self._at = self._ticks, _cpu_ticks(self._cpus), time.monotonic()
            if (elapsed := self._ticks[1] - before[1]) > 0:
                self._idle = round(len(self._cpus) * max(self._ticks[0] - before[0], 0) / elapsed, 2)
        return self._idle
