"""Spreads a burst of starts over time. All at once they would share the CPUs, and each miss its own deadline."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from hostagent.cpus import IdleCpus
from ramet.tasks import Lease

AT_ONCE = max(16, 4 * (os.cpu_count() or 1))
USUAL_S = 10
MOST_EXTENSIONS = 12
SPARE_SHARE = 0.25


class Turns:
    def __init__(
        self, at_once: int = AT_ONCE, usual_s: float = USUAL_S, has_spare_cpu: Callable[[], bool] | None = None
    ) -> None:
        self._places, self._usual_s, cpus = asyncio.Semaphore(at_once), usual_s, IdleCpus()
        self._has_spare_cpu = has_spare_cpu or (lambda: cpus.lately() > SPARE_SHARE * cpus.count)

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """Work that outlasts its turn goes on without one, so that guests that hang do not hold up the others.

        But not while the CPUs are busy. Then it is more likely slow, and more starts beside it would make all fail.
        """
        await self._places.acquire()
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def begin_to_watch() -> None:
            nonlocal timer
            self._has_spare_cpu()  # It tells of the time since it was last asked.
            timer = loop.call_later(self._usual_s / 2, judge, MOST_EXTENSIONS)

        def judge(extensions: int) -> None:
            nonlocal timer
            if extensions and not self._has_spare_cpu():
                timer = loop.call_later(self._usual_s, judge, extensions - 1)
            else:
                place.release()

        with Lease(self._places.release) as place:
            timer = loop.call_later(self._usual_s / 2, begin_to_watch)
            try:
                yield
            finally:
                timer.cancel()
