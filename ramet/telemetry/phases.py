"""Where an operation's time goes. Its phases follow each other with no gap, so they add up to the whole."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Literal

import structlog
from prometheus_client import Histogram

from ramet.errors import explain
from ramet.telemetry.metrics import OK, PHASE_SECONDS

log = structlog.get_logger()

SLOW_S = 2
"""An operation that takes longer is logged as info, and any other as debug."""
REST = "rest"

Service = Literal["controlplane", "hostagent"]


class _Timeline:
    def __init__(self, outer: "_Timeline | None") -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()
        self.outermost_began: float = outer.outermost_began if outer else self._last

    def lap(self, phase: str) -> None:
        began, self._last = self._last, time.perf_counter()
        self.seconds[phase] = self.seconds.get(phase, 0) + self._last - began


_current = ContextVar[_Timeline | None]("timeline", default=None)


def lap(phase: str) -> None:
    """Names what has been done since the last lap. Outside an operation it does nothing."""
    if timeline := _current.get():
        timeline.lap(phase)


def elapsed_ms() -> float | None:
    """Since the outermost operation that is under way began."""
    timeline = _current.get()
    return round((time.perf_counter() - timeline.outermost_began) * 1000, 1) if timeline else None


@cache
def _series(service: str, operation: str, phase: str) -> Histogram:
    return PHASE_SECONDS.labels(service, operation, phase)


@contextmanager
def timed(service: Service, operation: str, sandbox_id: str | None = None) -> Iterator[None]:
    """Laps within it are its own, so work that runs side by side needs one of these each."""
    timeline, code = _Timeline(_current.get()), OK
    outer = _current.set(timeline)
    try:
        yield
    except BaseException as error:
        code = explain(error).code if isinstance(error, Exception) else "cancelled"
        raise
    finally:
        _current.reset(outer)
        timeline.lap(REST)
        if code == OK:
            for phase, seconds in timeline.seconds.items():
                _series(service, operation, phase).observe(seconds)
        whole_s = sum(timeline.seconds.values())
        (log.info if whole_s > SLOW_S else log.debug)(
            "phases",
            service=service,
            operation=operation,
            code=code,
            ms=round(whole_s * 1000, 1),
            phases_ms={phase: round(seconds * 1000, 1) for phase, seconds in timeline.seconds.items()},
            **({"sandbox": sandbox_id[:128]} if sandbox_id else {}),
        )
