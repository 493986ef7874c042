"""The parts of a host agent that images need, in the test's own process."""

import shutil
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import psutil

from hostagent import parts
from hostagent.admission import Admission
from hostagent.guest.client import Command
from hostagent.guest.kernel import BootFiles
from hostagent.images.service import Images
from hostagent.launcher import Launcher
from hostagent.network.base import NoNetwork
from hostagent.sandbox import Sandbox
from hostagent.snapshots.manifest import DEFAULT_PATH
from hostagent.storage import Storage
from hostagent.templates.base import ensure_built
from ramet.blobs.directory import DirectoryStore
from ramet.build_wire import Image
from ramet.config import Settings
from ramet.ids import new_id
from tests import oci


async def sh(guest, script, user="root"):
    """The words that it prints, a space apart."""
    with guest.spawn(Command(["/bin/sh", "-c", script], user, {"PATH": DEFAULT_PATH}, cwd="/")) as stream:
        return " ".join(b"".join([chunk async for chunk in stream.chunks()]).decode().split())


class _CountingLauncher(Launcher):
    boots = 0

    async def boot(self, manifest, resources):
        self.boots += 1
        return await super().boot(manifest, resources)


class ImageHost:
    @classmethod
    @asynccontextmanager
    async def open(cls, home, *, boots=True, **settings):
        self = cls()
        self.home, self.settings, self.launcher = home, Settings(home=home, **settings), None
        async with AsyncExitStack() as undo:
            undo.callback(shutil.rmtree, home)
            disks = parts.open_disks(self.settings, home / "disks")
            undo.push_async_callback(disks.close)
            self.storage = Storage(home / "host", DirectoryStore(home / "blobs"), disks, self.settings, [])
            undo.push_async_callback(self.storage.close)
            if boots:
                await disks.reclaim()
                files = BootFiles.assemble((await ensure_built(self.settings, disks)).kernel, home / "initramfs")
                engine = await parts.open_engine(self.settings, home / "engine", files)
                self.launcher = _CountingLauncher(engine, NoNetwork("a test"), self.storage, files, 0)
            self.images = self._images(self.settings)
            undo.push_async_callback(lambda: self.images.close())
            yield self

    def _images(self, settings):
        return Images(settings, self.storage, self.launcher, Admission(settings))

    @property
    def boots(self):
        return self.launcher.boots

    @asynccontextmanager
    async def reopened(self, **settings):
        """As after a restart with these settings, and another without them."""
        await self.images.close()
        self.images = self._images(Settings(**self.settings.model_dump(exclude_unset=True) | settings))
        try:
            yield
        finally:
            await self.images.close()
            self.images = self._images(self.settings)

    @asynccontextmanager
    async def holding(self, image, team="team", log=lambda line: None):
        """`image` is a reference, an archive's bytes, or an oci.Image."""
        archive = None if isinstance(image, str) else self.home / new_id("upload-")
        if archive:
            archive.write_bytes(image if isinstance(image, bytes) else oci.oci_archive(image))
        try:
            resolved = await self.images.resolve(
                Image(team_id=team, reference="archive:x" if archive else image), archive
            )
            async with self.images.disk_of(resolved, log) as manifest:
                yield manifest
        finally:
            if archive:
                archive.unlink()

    async def disk(self, image, **options):
        async with self.holding(image, **options) as manifest:
            return manifest

    @asynccontextmanager
    async def boot(self, manifest):
        sandbox = Sandbox(
            "test", await self.launcher.boot(manifest, manifest.resources), manifest.id, manifest.workload
        )
        try:
            await sandbox.machine.vm.resume()
            await sandbox.finish_boot()
            yield sandbox.guest
        finally:
            await sandbox.stop("the test is over")

    async def holdings(self):
        """Once uploads are done: the snapshots, the files on the disk or only open, and the processes."""
        snapshots = {manifest.id for manifest in self.storage.snapshots.starting_with("")}
        for name in snapshots:
            await self.storage.snapshots.upload(name)
        await self.storage.collected()
        named = {path for part in ("host/layers", "host/images", "blobs") for path in (self.home / part).rglob("*")}
        opened = []
        for link in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                opened += [link] if f"{self.home}/host/images" in str(link.readlink()) else []
        return snapshots, named, opened, len(psutil.Process().children())
