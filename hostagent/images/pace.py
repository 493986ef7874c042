"""How hard this host presses each registry."""

import asyncio
import time
from collections.abc import Hashable
from email.utils import parsedate_to_datetime

from ramet.config import Settings

MAX_PAUSE_S = 3600
MAX_REMEMBERED = 1024


def retry_after_s(header: str) -> float | None:
    """It is a number of seconds or a date."""
    try:
        wait_s = int(header) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(wait_s, 0), MAX_PAUSE_S)


class Pace:
    def __init__(self, settings: Settings) -> None:
        # Apart, so that looking an image up never waits for the gigabytes of others.
        self.documents = asyncio.Semaphore(settings.registry_connections)
        self.downloads = asyncio.Semaphore(settings.registry_connections)
        self._interval_s = 1 / settings.registry_requests_per_s
        self._next_at = 0.0
        self._paused_until: dict[Hashable, float] = {}

    async def wait_turn(self) -> None:
        """A second's worth of requests may go at once."""
        now = time.monotonic()
        mine = max(self._next_at, now - max(1 - self._interval_s, 0))
        self._next_at = mine + self._interval_s
        await asyncio.sleep(mine - now)

    def pause(self, account: Hashable, wait_s: float) -> None:
        """Registries count by account, so one that has used up its share holds up no other."""
        now = time.monotonic()
        self._paused_until = {key: until for key, until in self._paused_until.items() if until > now}
        self._paused_until[account] = now + max(wait_s, self.pause_left_s(account))

    def pause_left_s(self, account: Hashable) -> float:
        return max(self._paused_until.get(account, 0) - time.monotonic(), 0)


class Paces:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._by_host: dict[str, Pace] = {}  # Least recently used first.

    def of(self, host: str) -> Pace:
        pace = self._by_host.pop(host) if host in self._by_host else Pace(self._settings)
        self._by_host[host] = pace
        if len(self._by_host) > MAX_REMEMBERED:
            del self._by_host[next(iter(self._by_host))]
        return pace
