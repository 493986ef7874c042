"""Adds the layers that the cache lacks of one image, while the next ones download."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass

from hostagent.images import native, ordinary
from hostagent.images.blobs import BadArchive, Blob
from hostagent.images.cache import Bulk, ImageCache
from hostagent.images.chains import shared, shortened
from hostagent.images.resolved import Fetch, ImageLayer, ResolvedImage
from hostagent.images.scratch import Scratch
from hostagent.images.unpacker import UnpackFailed
from hostagent.snapshots.layers import new_layer
from hostagent.snapshots.manifest import DiskImage, Layer, Manifest
from hostagent.storage import Storage
from ramet.build_wire import BadImage
from ramet.config import Settings
from ramet.files import MIB
from ramet.tasks import Lease
from ramet.wire import Resources


class _Downloads:
    """Keeps a few under way, ahead of the layer that is in use."""

    def __init__(self, fetch: Fetch, layers: Sequence[ImageLayer], ahead: int) -> None:
        self._fetch, self._waiting, self._ahead = fetch, deque(layers), ahead
        self._running = deque[asyncio.Task[Blob]]()

    @asynccontextmanager
    async def next(self) -> AsyncIterator[Blob]:
        while self._waiting and len(self._running) <= self._ahead:
            self._running.append(asyncio.create_task(self._fetch(self._waiting.popleft())))
        blob = await self._running[0]
        self._running.popleft()
        with blob.file:
            yield blob

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        for outcome in await asyncio.gather(*self._running, return_exceptions=True):
            if isinstance(outcome, Blob):
                outcome.file.close()


@dataclass(frozen=True)
class Pull:
    settings: Settings
    storage: Storage
    cache: ImageCache
    scratch: Scratch
    vm: ordinary.UnpackingVm
    image: ResolvedImage
    names: Sequence[str]
    log: Callable[[str], None]

    async def run(self, claims: dict[int, Lease], *, ahead: int) -> None:
        """`claims` are on the last of `names`. Each is released as soon as the cache has its snapshot."""
        await self.storage.require_room()
        if 0 in claims:
            await self._add_empty_disk()
            claims[0].release()
        numbers = [number for number in claims if number]
        async with AsyncExitStack() as undo:
            undo.push_async_callback(self.vm.close)
            fetch = await undo.enter_async_context(self.image.source.open())
            downloads = _Downloads(fetch, [self.image.layers[number - 1] for number in numbers], ahead)
            undo.push_async_callback(downloads.close)
            for number in numbers:
                layer, title = self.image.layers[number - 1], f"Layer {number} of {len(self.image.layers)}"
                self.log(f"{title}: {layer.content[:19]}, {layer.size / MIB:.1f} MiB")
                async with downloads.next() as blob:
                    try:
                        await self._add_layer(number, layer, blob)
                    except (BadArchive, BadImage, UnpackFailed) as error:
                        raise BadImage(f"{title} ({layer.content[:19]}): {error}") from None
                claims[number].release()

    def _manifest(self, number: int, chain: Sequence[Layer], resources: Resources) -> Manifest:
        disk = DiskImage(format=self.storage.disks.format, layers=tuple(chain))
        return Manifest(id=self.names[number], resources=resources, disk=disk)

    async def _add_empty_disk(self) -> None:
        """An overlaybd image brings its own file system."""
        chain = [] if self.image.is_overlaybd else [shared(new_layer("disk"))]
        with self.storage.layers.pin(chain):
            for layer in chain:
                await ordinary.make_empty_disk(self.storage, self.scratch.directory, self.storage.layers.path(layer))
            self.cache.add(self._manifest(0, chain, ordinary.resources_for(Bulk())), Bulk(), None)

    async def _add_layer(self, number: int, layer: ImageLayer, blob: Blob) -> None:
        layers, (below, note) = self.storage.layers, self.cache.get(self.names[number - 1])
        with ExitStack() as held:
            if self.image.is_overlaybd:
                top = new_layer("disk")
                held.enter_context(layers.pin([top]))
                bulk, disk_mb = await native.place(
                    blob, layer, layers.path(top), note.bulk, self.settings, self.scratch
                )
                resources = below.resources.model_copy(update={"disk_mb": max(disk_mb, below.resources.disk_mb)})
            else:
                bulk = await ordinary.measure(blob, layer, note.bulk, self.settings)
                self._require_room(bulk)
                resources = ordinary.resources_for(note.bulk + bulk)
                top = await self.vm.apply(blob, below, resources)
            sizes = [*note.layer_sizes.values(), layers.path(top).stat().st_size]
            chain = await shortened(self.storage, [*below.disk.layers, shared(top)], sizes, resources.disk_mb, held)
            if self.image.is_overlaybd and number == len(self.image.layers):
                await native.require_ext4(layers, chain)
            self.cache.add(self._manifest(number, chain, resources), note.bulk + bulk, note)

    def _require_room(self, bulk: Bulk) -> None:
        size, quota_mb = bulk.size + bulk.files * 4096, self.settings.upper_quota_mb
        if self.storage.disks.format == "overlaybd" and size > quota_mb * MIB:
            raise BadImage(f"It holds over {quota_mb} MiB, the most that a disk layer takes (RAMET_UPPER_QUOTA_MB).")
        self.scratch.require_room(size)
