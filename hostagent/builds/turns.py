"""When a build may begin."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from weakref import WeakValueDictionary

from ramet.tasks import Quiet

QUIET_S = 2
# A host that starts sandboxes without a break must still get through its catalogue.
MAX_DEFERENCE_S = 60


class Locks:
    """A lock for each key, which exists while somebody holds it or waits for it."""

    def __init__(self) -> None:
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    def __getitem__(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


class Turns:
    def __init__(self, limit: int, background_limit: int) -> None:
        self._places, self._background_places = asyncio.Semaphore(limit), asyncio.Semaphore(background_limit)
        self.starts = Quiet(QUIET_S)
        """Disturbed by each start of a sandbox."""

    async def _defer(self) -> None:
        """Returns when a place is free that nobody waits for."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.starts.wait(), MAX_DEFERENCE_S)
            if not self._places.locked():
                return
            await asyncio.sleep(QUIET_S / 10)

    @asynccontextmanager
    async def take(self, *, background: bool) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            if background:
                await held.enter_async_context(self._background_places)
                await self._defer()
            await held.enter_async_context(self._places)
            yield
