"""Ordinary layers, which are tars: measured and checked on the host, and unpacked inside a VM."""

import asyncio
import posixpath
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path

from hostagent.admission import Admission
from hostagent.images.blobs import Blob
from hostagent.images.cache import Bulk
from hostagent.images.documents import Hasher
from hostagent.images.entries import Entry, Kind
from hostagent.images.resolved import ImageLayer
from hostagent.images.tar import Tar
from hostagent.images.threads import exhaust
from hostagent.images.unpacker import unpack
from hostagent.launcher import Launcher
from hostagent.programs import run
from hostagent.sandbox import Sandbox
from hostagent.snapshots.manifest import Layer, Manifest
from hostagent.storage import Storage
from ramet.build_wire import BadImage
from ramet.config import Settings
from ramet.errors import NoCapacity, RametError, SandboxGone
from ramet.files import MIB
from ramet.ids import new_id
from ramet.wire import Resources

DISK_STEP_MB = 8192
SPARE_MB = 2048
# ext4 gets an inode for every so many bytes of the disk.
BYTES_PER_INODE = 16384
# Each seal deepens the running VM's chain, which overlaybd ends at 254.
MAX_VM_DEPTH = 64
CAPACITY_POLL_S = 2
_WHITEOUT, _OPAQUE, _AUFS_OWN = ".wh.", ".wh..wh..opq", ".wh..wh."


def resources_for(bulk: Bulk) -> Resources:
    """The disk grows in large steps, as each takes a boot."""
    needed = max(bulk.size + bulk.files * 4096, bulk.files * BYTES_PER_INODE)
    needed_mb = needed * 11 // 10 // MIB + SPARE_MB
    return Resources(cpu_count=1, memory_mb=512, disk_mb=needed_mb + -needed_mb % DISK_STEP_MB)


async def make_empty_disk(storage: Storage, scratch: Path, layer: Path) -> None:
    raw = scratch / new_id("empty-")
    try:
        with raw.open("xb") as file:
            file.truncate(DISK_STEP_MB * MIB)
        options = "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0"
        sizes = ["-m", "0", "-b", "4096", "-I", "256", "-i", str(BYTES_PER_INODE)]
        await run("mkfs.ext4", "-q", *sizes, "-L", "root", "-E", options, raw)
        await storage.disks.import_raw(raw, layer)
    finally:
        raw.unlink(missing_ok=True)


def check_bulk(bulk: Bulk, settings: Settings) -> None:
    if bulk.size > settings.max_image_mb * MIB:
        raise BadImage(f"The image holds over {settings.max_image_mb} MiB (RAMET_MAX_IMAGE_MB).")
    if bulk.files > settings.max_image_files:
        raise BadImage(f"The image holds over {settings.max_image_files} files (RAMET_MAX_IMAGE_FILES).")


async def measure(blob: Blob, layer: ImageLayer, below: Bulk, settings: Settings) -> Bulk:
    """Read a layer through, so that a bomb, a forgery or damage is found before a VM sees it."""
    hasher, size, files = Hasher(layer.content), 0, 0

    def chunks() -> Iterator[bytes]:
        nonlocal size
        for chunk in blob.plain_chunks():
            hasher.update(chunk)
            size += len(chunk)
            check_bulk(below + Bulk(size=size, files=files), settings)
            yield chunk

    def steps() -> Iterator[bytes]:
        nonlocal files
        stream = chunks()
        for entry in Tar(stream):
            _meaning(entry)
            files += 1
            yield from (b"" for _ in entry.data)
            yield b""
        yield from (b"" for _ in stream)

    await exhaust(steps())
    check_bulk(below + Bulk(size=size, files=files), settings)
    if hasher.digest != layer.content:
        raise BadImage("Its content does not match the digest in the image's configuration.")
    return Bulk(size=size, files=files)


def _meaning(entry: Entry) -> Entry | None:
    parent, name = posixpath.split(entry.path)
    if name == _OPAQUE:
        return Entry(parent, Kind.OPAQUE)
    if f"/{_AUFS_OWN}" in f"/{entry.path}":
        return None
    if not name.startswith(_WHITEOUT):
        return entry
    if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
        raise BadImage(f"The whiteout {entry.path[:200]!r} names no file.")
    return Entry(posixpath.join(parent, hidden), Kind.WHITEOUT)


class UnpackingVm:
    """It runs nothing of the image. One boot serves as many layers as it can."""

    def __init__(self, launcher: Launcher, admission: Admission, log: Callable[[str], None], background: bool) -> None:
        self._launcher, self._admission, self._log, self._background = launcher, admission, log, background
        self._sandbox: Sandbox | None = None
        self._undo = AsyncExitStack()

    async def _admit(self, resources: Resources) -> None:
        said = False
        while True:
            try:
                self._undo.enter_context(self._admission.admit(resources, 0))
                return
            except NoCapacity as error:
                if not self._background:
                    raise
                if not said:
                    self._log(f"Waiting for room. {error}")
                said = True
                await asyncio.sleep(CAPACITY_POLL_S)

    async def _running(self, disk: Manifest, resources: Resources) -> Sandbox:
        machine = self._sandbox and self._sandbox.machine
        if machine and (machine.resources != resources or len(machine.root.lowers) >= MAX_VM_DEPTH):
            await self.close()
        if self._sandbox is None:
            await self._admit(resources)
            self._sandbox = Sandbox("image", await self._launcher.boot(disk, resources), disk.id, disk.workload)
            self._undo.push_async_callback(self._sandbox.stop, "its image is unpacked")
            await self._sandbox.machine.vm.resume()
            await self._sandbox.finish_boot()
        return self._sandbox

    async def apply(self, blob: Blob, disk: Manifest, resources: Resources) -> Layer:
        """`disk` reads as the last call left it. The new layer stays until `close` or the next call."""
        try:
            sandbox = await self._running(disk, resources)
            await unpack(sandbox.guest, filter(None, map(_meaning, Tar(blob.plain_chunks()))), as_layer=True)
            machine = sandbox.machine
            await machine.stage_disk()
            await machine.vm.pause()
            await machine.seal_disk()
            await machine.vm.resume()
        except SandboxGone as gone:
            raise RametError(f"The VM that unpacks the image has ended: {gone}") from None
        return machine.root.lowers[-1]

    async def close(self) -> None:
        self._sandbox = None
        await asyncio.shield(self._undo.pop_all().aclose())
