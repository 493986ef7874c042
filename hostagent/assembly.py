"""Chooses each part of a host agent from the settings, and puts them together."""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from hostagent.agent import HostAgent
from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.engines import accelerator
from hostagent.engines.base import Engine
from hostagent.engines.qemu import QemuEngine
from hostagent.guest.kernel import BootFiles, guestd_path
from hostagent.machine import Launcher
from hostagent.network.rootless import open_network
from hostagent.programs import PACKAGES, find
from hostagent.snapshots.layers import new_layer
from hostagent.snapshots.manifest import DiskImage, Manifest
from hostagent.storage import Storage
from hostagent.templates import base
from ramet.blobs.directory import DirectoryStore
from ramet.config import Settings
from ramet.errors import DiskFull
from ramet.files import fsync, partial_name
from ramet.ids import new_id
from ramet.progress import console, step


@dataclass(frozen=True)
class Host:
    agent: HostAgent
    base_template: Manifest
    engine: Engine
    boot_files: BootFiles
    acceleration: str
    network: str


async def _install_base(settings: Settings, root: Path, storage: Storage) -> tuple[Manifest, Path]:
    """A home keeps its own copy of the template and the kernel, so the cache may be deleted at any time."""
    recipe = base.recipe_digest(settings, storage.disks)
    kernel = root / f"kernel-{recipe}"
    template = next((m for m in storage.snapshots.starting_with(f"base-{recipe}-") if m.memory is None), None)
    for other in root.glob("kernel-*"):
        if other != kernel:
            shutil.rmtree(other)
    if template and kernel.is_dir():
        return template, kernel
    image = await base.ensure_built(settings, storage.disks)
    if not kernel.is_dir():
        partial = Path(shutil.copytree(image.kernel, partial_name(kernel)))
        for path in partial.rglob("*"):
            fsync(path)
        partial.rename(kernel)
    if template is None:
        layer = new_layer("disk")
        disk = DiskImage(format=storage.disks.format, layers=(layer,))
        template = Manifest(id=new_id(f"base-{recipe}-"), resources=base.RESOURCES, workload=base.WORKLOAD, disk=disk)
        with storage.layers.pin([layer]):
            try:
                os.link(image.layer, storage.layers.path(layer))
            except OSError:
                shutil.copyfile(image.layer, storage.layers.path(layer))
            storage.snapshots.add(template)
        await storage.snapshots.persist(template.id)
        storage.snapshots.upload_later(template.id)
    return template, kernel


@asynccontextmanager
async def open_host(settings: Settings) -> AsyncIterator[Host]:
    guestd_path()
    for program in PACKAGES:
        find(program)
    root = settings.home / "host"
    async with AsyncExitStack() as undo:
        storage = Storage(root, DirectoryStore(settings.home / "blobs"), Qcow2Disks(), settings)
        undo.push_async_callback(storage.close)
        template, kernel = await _install_base(settings, root, storage)
        boot_files = BootFiles.assemble(kernel, root / "initramfs")
        choice = await accelerator.choose(settings.accel, boot_files.kernel)
        engine = await QemuEngine.open(choice.accelerator, root / "engine")
        network = await open_network(settings.uplink)
        undo.push_async_callback(network.close)
        agent = HostAgent(settings, storage, Launcher(engine, network, storage, boot_files))
        undo.push_async_callback(agent.close)
        try:
            with step("Warming up the base template"):
                await agent.keep_warm(template.id)
        except (DiskFull, OSError) as error:
            # The API must come up all the same, as it is how snapshots are deleted.
            console.print(f"Going on without a warm pool: {error}")
        yield Host(agent, template, engine, boot_files, str(choice), network.description)
