"""What Ramet counts as it works. No label may take a value that a client or a guest can choose."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Counter, Histogram

from ramet.errors import explain

OK = "ok"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Work:
    """One sort of work: a count by outcome, and how long it took when it succeeded."""

    def __init__(self, noun: str, what: str, *labels: str) -> None:
        self._count = Counter(f"ramet_{noun}s", f"{what}, by outcome.", [*labels, "code"])
        self._seconds = Histogram(f"ramet_{noun}_seconds", f"{what}: time to succeed.", labels, buckets=SECONDS)
        if not labels:
            self._count.labels(OK)  # From zero, as its histogram is. `rate` misses all that a series is born with.

    @contextmanager
    def measure(self, *labels: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except BaseException as error:
            self._count.labels(*labels, explain(error).code if isinstance(error, Exception) else "cancelled").inc()
            raise
        self._count.labels(*labels, OK).inc()
        (self._seconds.labels(*labels) if labels else self._seconds).observe(time.perf_counter() - began)


REQUESTS = Counter("ramet_requests", "Requests that have ended, by outcome.", ["service", "operation", "code"])
REQUEST_SECONDS = Histogram(
    "ramet_request_seconds", "Time until a response began.", ["service", "operation"], buckets=SECONDS
)

PLACEMENTS = Work("placement", "Searches for a host with room")
STARTS = Work("start", "Starts of sandboxes", "kind")
CAPTURES = Work("capture", "Captures of sandboxes", "purpose")
STOP_SECONDS = Histogram(
    "ramet_stop_seconds", "Time for which a capture held up a sandbox that goes on.", buckets=SECONDS
)
PHASE_SECONDS = Histogram(
    "ramet_phase_seconds", "Phases of operations that succeeded.", ["service", "operation", "phase"], buckets=SECONDS
)

STORE_REQUESTS = Work("store_request", "Requests to the blob store", "store", "operation")
STORE_BYTES = Counter("ramet_store_bytes", "Bytes moved to and from the blob store.", ["store", "direction"])
RECLAIMS = Counter("ramet_reclaims", "Times that a sandbox's cache was emptied.", ["cache"])
CACHE_LOOKUPS = Counter("ramet_cache_lookups", "Lookups in this host's caches.", ["cache", "result"])
