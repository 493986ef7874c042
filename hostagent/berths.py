"""Network slots on which the engine has set up ahead what it can, such as a jailed process."""

import asyncio
from collections import deque

from hostagent.engines.base import Berth, Engine
from hostagent.network.base import Network, Slot
from ramet.tasks import Background, Quiet


class Berths:
    def __init__(self, engine: Engine, network: Network, size: int, quiet: Quiet) -> None:
        self._engine, self._network = engine, network
        self._size = size if engine.prepares else 0
        self._ready = deque[tuple[Slot, Berth | None]]()
        self._quiet = quiet
        self._background = Background()
        self._filling: asyncio.Task[None] | None = None

    async def fill(self) -> None:
        while len(self._ready) < self._size:
            await self._quiet.wait()
            slot = await self._network.acquire()
            try:
                self._ready.append((slot, await self._engine.prepare(slot)))
            except BaseException:
                await self._network.release(slot)
                raise

    async def take(self) -> tuple[Slot, Berth | None]:
        """The caller releases the slot, and hands the berth to a launch before it next awaits."""
        if self._size and (self._filling is None or self._filling.done()):
            self._filling = self._background.start("preparing jails", self.fill())
        return self._ready.popleft() if self._ready else (await self._network.acquire(), None)

    async def close(self) -> None:
        self._size = 0
        await self._background.close()
        while self._ready:
            slot, berth = self._ready.pop()
            if berth:
                await berth.close()
            await self._network.release(slot)
