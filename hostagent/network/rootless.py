"""Guest networking that needs no root: a pool of ready slots in front of a helper process."""

import asyncio
import itertools
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import structlog

from hostagent.network.base import Network, Slot
from hostagent.network.hub import Hub
from hostagent.network.messages import SLOT_INDEXES
from hostagent.network.uplink import Uplink
from hostagent.programs import find
from ramet.errors import RametError, Unsupported
from ramet.network_policy import NetworkPolicy

log = structlog.get_logger(__name__)

POOL_SIZE = 24
"""Enough for the largest fork, with a few creates beside it."""

QUIET_PERIOD_S = 0.5
"""How long after an `acquire` the pool is left alone, while the VMs that took the slots start."""


class RootlessNetwork(Network):
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._nft = find("nft", package="nftables")
        self._hub: Hub | None = None
        self._starting = asyncio.Lock()
        self._closed = False
        self._ready: deque[Slot] = deque()
        self._taps: dict[int, int] = {}  # of every slot, ready or handed out
        # An index decides a slot's address in the hub. Going round all of them before using one again means that no
        # guest inherits another's tracked connections.
        self._indexes = (number % SLOT_INDEXES for number in itertools.count())
        # The last close of a tap sleeps in the kernel for tens of milliseconds.
        self._closers = ThreadPoolExecutor(16, thread_name_prefix="close-tap")
        self._demand = asyncio.Event()
        self._refiller: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, uplink: Uplink) -> "RootlessNetwork":
        network = cls(uplink)
        try:
            network._ready.append(await network._add_slot(await network._live_hub(), urgent=True))
        except BaseException:
            await network.close()
            raise
        network._refiller = asyncio.create_task(network._keep_pool_full())
        return network

    @property
    def description(self) -> str:
        return self._uplink.description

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
        if policy != NetworkPolicy():
            raise Unsupported.feature("network policies")

    async def adopt(self, index: int, pid: int, policy: NetworkPolicy) -> Slot:
        raise RametError("A slot of the slirp4netns uplink ends with its agent. Use RAMET_UPLINK=veth to keep it.")

    async def reclaim(self) -> None:
        pass  # The kernel has done it.

    async def release(self, slot: Slot) -> None:
        tap_fd = self._taps.pop(slot.index, None)
        if tap_fd is None:
            return
        if self._hub is not None:
            self._hub.unplug_slot(slot.index)
        await asyncio.shield(self._close_tap(tap_fd))

    async def close(self) -> None:
        self._closed = True
        await asyncio.shield(self._shut_down())

    async def _shut_down(self) -> None:
        if self._refiller is not None:
            self._refiller.cancel()
            await asyncio.wait([self._refiller])
        async with self._starting:
            if self._hub is not None:
                await self._hub.stop()
        self._ready.clear()
        while self._taps:
            self._close_tap(self._taps.popitem()[1])
        await asyncio.to_thread(self._closers.shutdown)

    async def _live_hub(self) -> Hub:
        async with self._starting:
            if self._closed:
                raise RametError("The network is closed.")
            if self._hub is not None and not self._hub.alive:
                await self._hub.stop()
                while self._ready:
                    self._close_tap(self._taps.pop(self._ready.pop().index))
                self._hub = None
            if self._hub is None:
                self._hub = await Hub.start(self._nft, self._uplink, self._close_tap)
            return self._hub

    async def _add_slot(self, hub: Hub, *, urgent: bool) -> Slot:
        index = next(index for index in self._indexes if index not in self._taps)
        self._taps[index] = await hub.add_slot(index, urgent=urgent)
        return Slot(index, self._taps[index])

    async def _keep_pool_full(self) -> None:
        while True:
            if self._demand.is_set():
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

    def _close_tap(self, tap_fd: int) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(self._closers, os.close, tap_fd)
