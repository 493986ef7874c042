"""Disks as overlaybd block devices. docs/overlaybd.md describes them.

This module keeps the devices' blocking calls off the event loop, in order, and safe from cancellation.
"""

import asyncio
import hashlib
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import structlog

from hostagent.disks import lsmt, quota, tcmu
from hostagent.disks.base import Disk, Disks, StoredLayer
from hostagent.disks.loading.client import EndpointClient
from hostagent.disks.overlaybd_api import Daemon
from hostagent.disks.overlaybd_device import OverlaybdDevice, Site
from ramet.config import Settings
from ramet.files import MIB
from ramet.tasks import Background, log_failure, outwait

log = structlog.get_logger()

SPARE_DEVICES = 4
# A call can wait for as long as the layer endpoint is down, so each disk may need a thread. Idle ones are reused.
_threads = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="overlaybd")


async def _finish(work: Callable[[], None], on_cancel: Callable[[], None] = lambda: None) -> None:
    """Run `work` in a thread. Cancellation waits for its end, so that no undo runs beside it."""
    future = asyncio.get_running_loop().run_in_executor(_threads, work)
    try:
        await asyncio.shield(future)
    except asyncio.CancelledError:
        on_cancel()
        await outwait(future)
        raise


async def _write_layer(layer: Path, pieces: Iterable[lsmt.Piece], disk_size: int) -> None:
    cancelled = threading.Event()

    def while_wanted() -> Iterator[lsmt.Piece]:
        for piece in pieces:
            if cancelled.is_set():
                raise InterruptedError
            yield piece

    await _finish(partial(lsmt.write_layer, layer, while_wanted(), disk_size), cancelled.set)


class OverlaybdDisk(Disk):
    def __init__(self, device: OverlaybdDevice, size_mb: int) -> None:
        self._device, self._size_mb = device, size_mb
        self._turn = asyncio.Lock()
        self.name, self.device, self.upper = device.name, device.node, device.upper

    async def stage(self, next_upper: Path) -> None:
        async with self._turn:
            await _finish(partial(self._device.stage, next_upper, self._size_mb))

    async def seal(self) -> None:
        async with self._turn:
            try:
                await _finish(self._device.seal)
            finally:
                self.upper = self._device.upper

    async def drop_cache(self) -> None:
        if not self._turn.locked():  # A call may wait long for the layer endpoint, and these would pile up behind it.
            async with self._turn:
                await _finish(self._device.drop_cache)

    def over_quota(self) -> str | None:
        return self._device.over_quota()

    async def close(self) -> None:
        async with self._turn:
            await _finish(self._device.remove)


class OverlaybdDisks(Disks):
    """`directory` is this object's alone. Nothing touches it or the kernel until a call needs a device."""

    format = "overlaybd"
    loads_on_demand = True

    def __init__(self, settings: Settings, directory: Path) -> None:
        self._settings, self._directory = settings, directory.absolute()
        self._endpoint = EndpointClient(settings) if settings.shares_store else None
        self._adopted: set[str] = set()
        self._spares: list[OverlaybdDevice] = []
        self._background = Background()
        self._refilling: asyncio.Task[None] | None = None

    @cached_property
    def _site(self) -> Site:
        tcmu.require_kernel_support()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        has_quotas = quota.is_enforced(self._directory)
        if not has_quotas:
            log.warning(
                "only the running agent bounds what a sandbox writes: put RAMET_HOME on XFS, mounted with prjquota",
                directory=str(self._directory),
            )
        bus = tcmu.Bus(hashlib.sha256(os.fsencode(self._directory.resolve())).hexdigest()[:16])
        return Site(self._settings, self._directory, bus, Daemon(self._settings.overlaybd_port), has_quotas)

    async def _prepare(self) -> OverlaybdDevice:
        device = OverlaybdDevice(self._site, secrets.token_hex(8))
        await self._or_remove(device, device.prepare)
        return device

    @staticmethod
    async def _or_remove(device: OverlaybdDevice, work: Callable[[], None]) -> None:
        try:
            await _finish(work)
        except BaseException:
            await _finish(device.remove)
            raise

    def _refill(self) -> None:
        async def fill() -> None:
            while len(self._spares) < SPARE_DEVICES:
                self._spares.append(await self._prepare())

        if self._refilling is None or self._refilling.done():
            self._refilling = self._background.start("preparing block devices", fill())

    async def prefetch(self, layers: Sequence[Path | StoredLayer]) -> None:
        if self._endpoint:
            await self._endpoint.prefetch(layers)

    async def open(self, layers: Sequence[Path | StoredLayer], upper: Path, size_mb: int) -> Disk:
        if self._endpoint:
            await self._endpoint.start(layers, reader="")
        device = self._spares.pop() if self._spares else await self._prepare()
        await self._or_remove(device, partial(device.start, layers, upper, size_mb))
        self._refill()
        return OverlaybdDisk(device, size_mb)

    async def adopt(self, name: str, upper: Path, staged: Path | None, size_mb: int) -> Disk:
        device = OverlaybdDevice(self._site, name)
        await _finish(partial(device.adopt, upper, staged))
        self._adopted.add(name)
        return OverlaybdDisk(device, size_mb)

    async def reclaim(self) -> None:
        found = self._site.bus.names() | {path.name for path in self._directory.iterdir()}
        await self._remove([OverlaybdDevice(self._site, name) for name in found - self._adopted])
        self._refill()

    @staticmethod
    async def _remove(devices: list[OverlaybdDevice]) -> None:
        # Together, since a removal mostly waits for the kernel's grace periods.
        outcomes = await asyncio.gather(*(_finish(device.remove) for device in devices), return_exceptions=True)
        for device, outcome in zip(devices, outcomes, strict=True):
            if outcome is not None:
                log_failure("removing a block device", outcome, disk=device.name)

    async def close(self) -> None:
        await self._background.close()
        spares, self._spares = self._spares, []
        await self._remove(spares)
        if "_site" in vars(self):
            await _finish(self._site.bus.remove_if_empty)

    async def import_raw(self, image: Path, layer: Path) -> None:
        size = image.stat().st_size
        await _write_layer(layer, lsmt.without_zeros(lsmt.read_raw(image)), size + -size % lsmt.SECTOR)

    async def squash(self, layers: Sequence[Path], keep: int, merged: Path, size_mb: int) -> None:
        pieces = lsmt.read_chain(layers[keep:])
        await _write_layer(merged, pieces if keep else lsmt.without_zeros(pieces), size_mb * MIB)
