"""What both uplinks share in the agent: a pool of ready slots in front of a helper process."""

import asyncio
import itertools
import os
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import structlog

from hostagent.network import nft
from hostagent.network.base import Network, Slot
from hostagent.network.hub import Hub
from hostagent.network.messages import Denial
from hostagent.network.plan import Plan
from ramet.errors import Busy, NoCapacity, RametError
from ramet.network_policy import NetworkPolicy

log = structlog.get_logger(__name__)

POOL_SIZE = 24
"""Enough for the largest fork, with a few creates beside it."""

QUIET_PERIOD_S = 0.5
"""How long after an `acquire` the pool is left alone, while the VMs that took the slots start."""


@dataclass
class Held:
    """A slot that is ready or handed out."""

    slot: Slot
    fd: int
    hub: Hub
    """The helper that knows it."""
    policy: NetworkPolicy = field(default_factory=NetworkPolicy)
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)


class PooledNetwork(Network):
    def __init__(self, plan: Plan) -> None:
        nft.program()
        self._plan = plan
        self._hub: Hub | None = None
        self._starting = asyncio.Lock()
        self._shutdown: asyncio.Task[None] | None = None
        self._ready: deque[Slot] = deque()
        self._held: dict[int, Held] = {}
        self._in_transit: set[int] = set()
        self._watchers: dict[int, Callable[[Denial], None]] = {}
        # Going round all the indexes leaves the most time between two guests with the same address.
        self._indexes = (number % plan.slot_count for number in itertools.count())
        # The last close of a tap sleeps in the kernel for tens of milliseconds.
        self._closers = ThreadPoolExecutor(16, thread_name_prefix="close-slot")
        self._demand = asyncio.Event()
        self._refiller: asyncio.Task[None] | None = None

    @abstractmethod
    async def _start_hub(self) -> Hub:
        """Start a helper that is ready to add slots."""

    @abstractmethod
    def _slot(self, index: int, fd: int) -> Slot:
        """The slot that this descriptor holds."""

    @abstractmethod
    async def _unplug(self, held: Held) -> None:
        """Have a released slot cut off."""

    @abstractmethod
    async def _leave(self, *, keep_used: bool) -> None:
        """Remove whatever the end of the helper and of the slots' descriptors would not."""

    @property
    def ready_slots(self) -> int:
        return len(self._ready)

    async def acquire(self) -> Slot:
        hub = await self._live_hub()
        self._demand.set()
        if self._ready:
            return self._ready.popleft()
        return await self._add_slot(hub, urgent=True)

    async def enforce(self, slot: Slot, policy: NetworkPolicy) -> None:
        held = self._find(slot)
        if held is None:
            raise RametError("The sandbox's network slot has been released.")
        async with held.changing:
            if policy == held.policy:
                return
            hub = await self._live_hub()
            if hub is not held.hub:
                raise RametError("The sandbox lost its network when the network helper died. Pause and resume it.")
            try:
                await hub.ask("enforce", slot.index, policy)
            except (Busy, asyncio.CancelledError):
                hub.tell("enforce", slot.index, held.policy)  # The request may yet be carried out.
                raise
            held.policy = policy

    def watch(self, slot: Slot, on_denial: Callable[[Denial], None]) -> None:
        self._watchers[slot.index] = on_denial

    def _denied(self, denial: Denial) -> None:
        if watcher := self._watchers.get(denial.index):
            watcher(denial)

    async def release(self, slot: Slot) -> None:
        if held := self._find(slot):
            del self._held[slot.index]
            await asyncio.shield(self._remove(held))

    async def close(self) -> None:
        await self._end(keep_used=False)

    async def detach(self) -> None:
        await self._end(keep_used=True)

    def _find(self, slot: Slot) -> Held | None:
        # A later slot can have the same index and descriptor, and so be equal.
        held = self._held.get(slot.index)
        return held if held and held.slot is slot else None

    async def _remove(self, held: Held) -> None:
        self._in_transit.add(held.slot.index)
        closing = self._close_fd(held.fd)
        try:
            await self._unplug(held)
        except (RametError, OSError) as error:
            log.warning("cannot unplug a network slot", slot=held.slot.index, reason=str(error))
        finally:
            self._in_transit.discard(held.slot.index)
        await closing

    async def _end(self, *, keep_used: bool) -> None:
        self._shutdown = self._shutdown or asyncio.create_task(self._shut_down(keep_used))
        await asyncio.shield(self._shutdown)

    async def _shut_down(self, keep_used: bool) -> None:
        if self._refiller is not None:
            self._refiller.cancel()
            await asyncio.wait([self._refiller])
        async with self._starting:
            try:
                await self._leave(keep_used=keep_used)
            except (RametError, OSError) as error:
                log.warning("cannot clear up the network; the next start will", reason=str(error))
            if self._hub is not None:
                await self._hub.stop()
        self._ready.clear()
        while self._held:
            self._close_fd(self._held.popitem()[1].fd)
        await asyncio.to_thread(self._closers.shutdown)

    async def _live_hub(self) -> Hub:
        async with self._starting:
            if self._shutdown is not None:
                raise RametError("The network is closed.")
            return await self._revive_hub()

    async def _revive_hub(self) -> Hub:
        if self._hub is not None and not self._hub.alive:
            await self._hub.stop()
            while self._ready:
                self._close_fd(self._held.pop(self._ready.pop().index).fd)
            self._hub = None
        if self._hub is None:
            self._hub = await self._start_hub()
            self._hub.on_denial = self._denied
        return self._hub

    async def _add_slot(self, hub: Hub, *, urgent: bool) -> Slot:
        if len(self._held) + len(self._in_transit) >= self._plan.slot_count:
            raise NoCapacity(f"Every address of RAMET_ADDRESS_POOL={self._plan.pool} is in use. Set a wider range.")
        index = next(index for index in self._indexes if index not in self._held and index not in self._in_transit)
        self._in_transit.add(index)
        self._watchers.pop(index, None)
        try:
            fd = await hub.add_slot(index, urgent=urgent)
        finally:
            self._in_transit.discard(index)
        held = self._held[index] = Held(self._slot(index, fd), fd, hub)
        return held.slot

    def _start_refilling(self) -> None:
        self._refiller = self._refiller or asyncio.create_task(self._keep_pool_full())

    async def _keep_pool_full(self) -> None:
        while True:
            if self._demand.is_set() or not self.quiet.reigns:
                self._demand.clear()
                await asyncio.sleep(QUIET_PERIOD_S)
                # Steady demand never leaves a quiet period, and must not leave the pool empty for good.
                await self._fill_to(POOL_SIZE // 4, yielding=False)
            else:
                await self._fill_to(POOL_SIZE, yielding=True)
                await self._demand.wait()

    async def _fill_to(self, size: int, *, yielding: bool) -> None:
        while len(self._ready) < size and not (yielding and self._demand.is_set()):
            if self._hub is None or not self._hub.alive:
                return  # The next `acquire` starts a new one.
            try:
                self._ready.append(await self._add_slot(self._hub, urgent=False))
            except RametError as error:
                log.warning("cannot refill the pool of network slots", reason=str(error))
                return

    def _close_fd(self, fd: int) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(self._closers, os.close, fd)
