"""Whether a sandbox has somewhere to go, counting those that this replica has already sent on their way."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from controlplane.db.sandbox_row import SandboxRow
from controlplane.plane import Plane
from controlplane.scheduler.needs import Need
from controlplane.starting import scheduler_of


class Room:
    """It books nothing, so a create may still be first. A sandbox in transit can cope with that."""

    def __init__(self, plane: Plane) -> None:
        self._scheduler, self._turn = scheduler_of(plane), asyncio.Lock()
        self._claims: dict[asyncio.Future[None], Need] = {}

    @asynccontextmanager
    async def claim(self, row: SandboxRow, need: Need) -> AsyncIterator[bool]:
        """Says whether another host has room for the sandbox. If so, that counts as taken until the block ends."""
        need, over = replace(need, avoid=frozenset({row.host_id})), asyncio.get_running_loop().create_future()
        try:
            yield await self._claim(need, over)
        finally:
            self._claims.pop(over, None)
            over.set_result(None)

    async def _claim(self, need: Need, over: asyncio.Future[None]) -> bool:
        while True:
            async with self._turn:
                rivals = {end: other for end, other in self._claims.items() if other.host_class == need.host_class}
                if await self._scheduler.has_room([each.memory_mb for each in (need, *rivals.values())], need):
                    self._claims[over] = need
                    return True
            if not rivals:
                return False
            # One that has been booked by now was counted twice.
            await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
