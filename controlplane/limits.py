"""Refusals for requests that are past one of the operator's limits."""

import time

from ramet.config import PREFIX, Settings
from ramet.errors import OverLimit, RateLimited


def check(settings: Settings, limit: str, what: str, value: int | None) -> None:
    """`limit` is the name of a setting."""
    if value is not None and value > (most := getattr(settings, limit)):
        raise OverLimit(f"{what} is {value}, and {PREFIX}{limit.upper()} allows {most}.")


class RequestRate:
    """A token bucket for each team, which holds one second's worth."""

    def __init__(self, per_s: int) -> None:
        self._per_s = per_s
        self._buckets: dict[str, tuple[float, float]] = {}

    def count(self, team_id: str) -> None:
        now = time.monotonic()
        tokens, then = self._buckets.get(team_id, (self._per_s, now))
        tokens = min(self._per_s, tokens + (now - then) * self._per_s)
        if tokens < 1:
            raise RateLimited(f"The team is over {PREFIX}MAX_REQUESTS_PER_S, {self._per_s} API requests a second.")
        self._buckets[team_id] = (tokens - 1, now)
