"""What is remembered of a sandbox for `get_metrics` and its logs. It is bounded, and lives in the agent's memory."""

import time
from collections import deque

from ramet.wire import Level, LogLine, Metric

KEPT_LINES = 500
KEPT_METRICS = 360
MAX_LINE_CHARACTERS = 500

Line = tuple[int, Level, str]


class Log:
    def __init__(self) -> None:
        self._lines = deque[Line](maxlen=KEPT_LINES)

    def add(self, level: Level, message: str) -> None:
        self._lines.append((time.time_ns() // 1000, level, message[:MAX_LINE_CHARACTERS]))

    def take(self) -> list[Line]:
        """Leaves it empty."""
        taken = list(self._lines)
        self._lines.clear()
        return taken

    def merge(self, taken: list[Line]) -> None:
        self._lines.extend(taken)

    def lines(self) -> list[LogLine]:
        return [
            LogLine(at=at, level=level, message=message.encode(errors="replace").decode())
            for at, level, message in sorted(self._lines, key=lambda line: line[0])
        ]


class History:
    def __init__(self) -> None:
        self.log = Log()
        self.metrics = deque[Metric](maxlen=KEPT_METRICS)
