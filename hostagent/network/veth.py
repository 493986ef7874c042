"""Guest networking through the host's own kernel, for root. A slot is held by its namespace, and so by its VM too."""

import asyncio
import os
from typing import Self

import structlog

from hostagent.network import namespaces
from hostagent.network.base import Slot
from hostagent.network.hub import Hub
from hostagent.network.plan import Plan
from hostagent.network.pooled import Held, PooledNetwork
from ramet.errors import RametError
from ramet.network_policy import NetworkPolicy
from ramet.tasks import Background

log = structlog.get_logger(__name__)

_RESTART_DELAY_S = 0.5


class VethNetwork(PooledNetwork):
    """It changes nothing on the host before the first `adopt`, `reclaim` or `acquire`."""

    outlives_agent = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._guarding = False
        self._reclaimed = False
        self._background = Background()

    @classmethod
    async def open(cls, plan: Plan) -> Self:
        network = cls(plan)
        try:
            await network._live_hub()
        except BaseException:
            await network.close()
            raise
        return network

    @property
    def description(self) -> str:
        return f"veth ({self._plan.pool})"

    async def acquire(self) -> Slot:
        if not self._reclaimed:
            await self.reclaim()
        return await super().acquire()

    async def adopt(self, index: int, pid: int, policy: NetworkPolicy) -> Slot:
        if not 0 <= index < self._plan.slot_count:
            raise RametError(f"RAMET_ADDRESS_POOL={self._plan.pool} has no room for network slot {index}.")
        if index in self._held:
            raise RametError(f"Network slot {index} is in use.")
        hub = await self._guarded_hub()
        try:
            fd = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        except OSError as error:
            raise RametError(f"Cannot open the network namespace of process {pid}: {error.strerror}.") from None
        held = Held(self._slot(index, fd), fd, hub, policy)
        try:
            await self._introduce(held, hub)
        except BaseException:
            os.close(fd)
            raise
        self._held[index] = held
        return held.slot

    async def reclaim(self) -> None:
        hub = await self._guarded_hub()
        async with self._starting:
            if not self._reclaimed:
                await hub.ask("reclaim")
                self._reclaimed = True
                self._start_refilling()

    async def _guarded_hub(self) -> Hub:
        hub = await self._live_hub()
        async with self._starting:
            if not self._guarding:
                await hub.ask("guard")
                self._guarding = True
        return hub

    async def _introduce(self, held: Held, hub: Hub) -> None:
        await hub.ask("adopt", held.slot.index, held.policy, str(held.slot.namespace))
        held.hub = hub

    async def _start_hub(self) -> Hub:
        hub = await Hub.start(self._plan, None, self._close_fd)
        try:
            if self._guarding:
                await self._resume_on(hub)
        except BaseException:
            await hub.stop()
            raise
        hub.on_death(lambda: self._background.start("restarting the network helper", self._restart()))
        return hub

    async def _resume_on(self, hub: Hub) -> None:
        """Hand a new helper all that the one before it had."""
        await hub.ask("guard")
        for held in list(self._held.values()):
            try:
                await self._introduce(held, hub)
            except RametError as error:
                if not hub.alive:
                    raise
                log.warning("a network slot was lost", slot=held.slot.index, reason=str(error))
        if self._reclaimed:
            await hub.ask("reclaim")

    async def _restart(self) -> None:
        """Running guests need a helper for their domains, so this does not wait for the next `acquire`."""
        while self._shutdown is None:
            await asyncio.sleep(_RESTART_DELAY_S)
            try:
                await self._live_hub()
            except (RametError, OSError) as error:
                log.error("cannot restart the network helper", reason=str(error))
            else:
                self._demand.set()
                return

    def _slot(self, index: int, fd: int) -> Slot:
        return Slot(index, tap_fd=None, namespace=namespaces.path_of(fd))

    async def _unplug(self, held: Held) -> None:
        hub = held.hub if held.hub.alive else await self._live_hub()
        await hub.ask("unplug", held.slot.index)

    async def _leave(self, *, keep_used: bool) -> None:
        await self._background.close()
        if self._guarding:
            hub = await self._revive_hub()
            for index in [slot.index for slot in self._ready] if keep_used else self._held:
                hub.tell("unplug", index)
            await hub.ask("retire")
