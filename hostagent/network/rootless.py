"""Guest networking that needs no root, and leaves no trace on the host. A slot is held by its tap's descriptor."""

from typing import Self

from hostagent.network.base import Slot
from hostagent.network.hub import Hub
from hostagent.network.plan import Plan
from hostagent.network.pooled import Held, PooledNetwork
from hostagent.network.uplink import Uplink
from ramet.errors import RametError
from ramet.network_policy import NetworkPolicy


class RootlessNetwork(PooledNetwork):
    def __init__(self, plan: Plan, uplink: Uplink) -> None:
        super().__init__(plan)
        self._uplink = uplink

    @classmethod
    async def open(cls, plan: Plan, uplink: Uplink) -> Self:
        network = cls(plan, uplink)
        try:
            network._ready.append(await network._add_slot(await network._live_hub(), urgent=True))
        except BaseException:
            await network.close()
            raise
        network._start_refilling()
        return network

    @property
    def description(self) -> str:
        return self._uplink.description

    async def adopt(self, index: int, pid: int, policy: NetworkPolicy) -> Slot:
        raise RametError("A slot of the slirp4netns uplink ends with its agent. With RAMET_UPLINK=veth it does not.")

    async def reclaim(self) -> None:
        pass  # The kernel has done it.

    async def _start_hub(self) -> Hub:
        hub = await Hub.start(self._plan, self._uplink, self._close_fd)
        try:
            await hub.ask("guard")
        except BaseException:
            await hub.stop()
            raise
        return hub

    def _slot(self, index: int, fd: int) -> Slot:
        return Slot(index, tap_fd=fd)

    async def _unplug(self, held: Held) -> None:
        held.hub.tell("unplug", held.slot.index)

    async def _leave(self, *, keep_used: bool) -> None:
        pass
