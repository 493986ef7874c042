"""From a container image to a disk. docs/container-images.md describes it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext
from pathlib import Path

from hostagent.admission import Admission
from hostagent.images.cache import ImageCache, names_of
from hostagent.images.ordinary import UnpackingVm
from hostagent.images.pull import Pull
from hostagent.images.registries import Registries
from hostagent.images.resolved import ResolvedImage
from hostagent.images.saved import SavedImage
from hostagent.images.scratch import Scratch
from hostagent.launcher import Launcher
from hostagent.snapshots.manifest import Manifest
from hostagent.storage import Storage
from ramet.build_wire import ARCHIVE_SCHEME, BadImage, Image
from ramet.config import Settings
from ramet.files import MIB

DOWNLOADS_AHEAD = 3
Log = Callable[[str], None]


class Images:
    def __init__(self, settings: Settings, storage: Storage, launcher: Launcher, admission: Admission) -> None:
        self._settings, self._storage, self._launcher, self._admission = settings, storage, launcher, admission
        root = settings.home / "host" / "images"
        self._scratch = Scratch(root / "scratch", settings)
        self._cache = ImageCache(root / "cache", storage, settings.image_cache_mb * MIB)
        self._registries = Registries(settings, self._scratch)
        self._turns = asyncio.Semaphore(settings.concurrent_unpacks)
        self._background_turns = asyncio.Semaphore(max(settings.concurrent_unpacks // 2, 1))

    async def resolve(self, image: Image, archive: Path | None = None) -> ResolvedImage:
        """`archive` is the upload that the reference names, if it names one. It must stay until `disk_of` is over."""
        if archive:
            resolved = await SavedImage(archive, self._scratch, self._settings).resolve(image)
        elif image.reference.startswith(ARCHIVE_SCHEME):
            raise BadImage(f"Nothing was uploaded as {image.reference[:200]}.")
        else:
            resolved = await self._registries.resolve(image)
        self._check(resolved)
        return resolved

    def _check(self, image: ResolvedImage) -> None:
        settings, disks = self._settings, self._storage.disks.format
        if len(image.layers) > settings.max_image_layers:
            raise BadImage(f"The image has over {settings.max_image_layers} layers (RAMET_MAX_IMAGE_LAYERS).")
        if sum(layer.size for layer in image.layers) > settings.max_image_mb * MIB:
            raise BadImage(f"The image holds over {settings.max_image_mb} MiB (RAMET_MAX_IMAGE_MB).")
        if image.is_overlaybd and disks != "overlaybd":
            raise BadImage(
                f"The image is in overlaybd format, and this host has {disks} disks. Use the image that it was made "
                "from, or a host with RAMET_DISKS=overlaybd."
            )

    @asynccontextmanager
    async def disk_of(self, image: ResolvedImage, log: Log, *, background: bool = False) -> AsyncIterator[Manifest]:
        """A snapshot with no memory, which stays for as long as the block. It is the cache's, and not to be deleted.

        Its disk is as large as the image needs, and may be booted larger.
        """
        names = names_of(image, self._storage.disks.format)
        with self._cache.hold(names) as held:
            try:
                await self._ensure(image, names, log, background)
                self._cache.keep(names)
            except BaseException:
                held.release()
                await self._cache.settled()
                raise
            yield self._cache.get(names[-1])[0]

    def _missing(self, names: Sequence[str]) -> range:
        """The numbers of those above the highest that the cache has."""
        return range(max((at + 1 for at, name in enumerate(names) if name in self._cache), default=0), len(names))

    async def _ensure(self, image: ResolvedImage, names: Sequence[str], log: Log, background: bool) -> None:
        """Layers that another pull is making are waited for. If that one fails, this one makes them."""
        if (have := self._missing(names).start - 1) > 0:
            log(f"The cache has {have} of the image's {len(image.layers)} layers")
        while missing := self._missing(names):
            if claim := self._cache.claim_among(names[missing.start :]):
                await claim.wait()
                continue
            # The turn comes before the claims, so nobody waits for a pull that is itself waiting in line.
            async with self._background_turns if background else nullcontext(), self._turns:
                missing = self._missing(names)
                if not missing or self._cache.claim_among(names[missing.start :]):
                    continue
                with ExitStack() as undo:
                    claims = {number: undo.enter_context(self._cache.claim(names[number])) for number in missing}
                    vm = UnpackingVm(self._launcher, self._admission, log, background)
                    pull = Pull(self._settings, self._storage, self._cache, self._scratch, vm, image, names, log)
                    await pull.run(claims, ahead=1 if background else DOWNLOADS_AHEAD)

    async def close(self) -> None:
        await self._registries.close()
        await self._cache.settled()
