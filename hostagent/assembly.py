"""Chooses each part of a host agent from the settings, and puts them together."""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from hostagent import parts
from hostagent.agent import HostAgent
from hostagent.disks.loading.serving import embedded_endpoint
from hostagent.engines.base import Engine
from hostagent.guest.kernel import BootFiles, guestd_path
from hostagent.launcher import Launcher
from hostagent.network.choice import open_network
from hostagent.records import RunRecord, RunRecords
from hostagent.reporting import Reporter
from hostagent.snapshots.layers import new_layer
from hostagent.snapshots.manifest import DiskImage, Manifest
from hostagent.storage import Storage
from hostagent.templates import base
from hostagent.workers.crew import Crew
from ramet.blobs.choice import open_store
from ramet.config import Settings
from ramet.errors import DiskFull, SetupError
from ramet.files import fsync, partial_name
from ramet.ids import new_id
from ramet.progress import console, step
from ramet.sharing_wire import BASE_PREFIX, OWN_BASE_PREFIX


@dataclass(frozen=True)
class Host:
    agent: HostAgent
    base_template: Manifest
    engine: Engine
    boot_files: BootFiles
    engine_description: str
    network: str


async def _install_base(settings: Settings, root: Path, storage: Storage) -> tuple[Manifest, Path]:
    """A home keeps its own copy of the template and the kernel, so the cache may be deleted at any time.

    With a shared store the template stays on this host, until a control plane asks for a copy for the whole cluster.
    """
    recipe = base.recipe_digest(settings, storage.disks)
    kernel = root / f"kernel-{recipe}"
    stem = f"{OWN_BASE_PREFIX if storage.shared else BASE_PREFIX}{recipe}-"
    template = next((m for m in storage.snapshots.starting_with(stem) if m.memory is None), None)
    for earlier in storage.snapshots.starting_with(OWN_BASE_PREFIX):
        if earlier != template:
            await storage.snapshots.delete(earlier.id)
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
        template = Manifest(id=new_id(stem), resources=base.RESOURCES, workload=base.WORKLOAD, disk=disk)
        with storage.layers.pin([layer]):
            try:
                os.link(image.layer, storage.layers.path(layer))
            except OSError:
                shutil.copyfile(image.layer, storage.layers.path(layer))
            storage.snapshots.add(template)
        await storage.snapshots.persist(template.id)
        storage.snapshots.upload_later(template.id)
    return template, kernel


def _check_inheritance(settings: Settings, inherited: list[RunRecord], keep_vms: bool) -> None:
    """Refuse to start in a way that would end sandboxes which an earlier agent left running."""
    for record in inherited:
        if not record.is_alive:
            continue
        if not keep_vms:
            raise SetupError(f"Sandbox {record.id} still runs in {settings.home}. Start `ramet hostagent` to adopt it.")
        if obstacle := record.obstacle(settings):
            raise SetupError(
                f"Cannot adopt sandbox {record.id}: {obstacle}. Change that back, and first end the running sandboxes."
            )


@asynccontextmanager
async def open_host(settings: Settings, *, keep_vms: bool = False) -> AsyncIterator[Host]:
    """With `keep_vms`, sandboxes that the last agent left are adopted, and are left running for the next.

    Only such an agent has workers. Any other shares its process with the gateway, which would still carry everything.
    """
    guestd_path()
    parts.check_combination(settings)
    root = settings.home / "host"
    records = RunRecords(root / "runs")
    inherited = records.load()
    _check_inheritance(settings, inherited, keep_vms)
    async with AsyncExitStack() as undo:
        if not keep_vms:
            await undo.enter_async_context(embedded_endpoint(settings))
        disks = parts.open_disks(settings, root / "disks")
        in_use = [layer for record in inherited for layer in record.machine.layers]
        store = open_store(settings)
        storage = Storage(root, store, disks, settings, in_use)
        undo.push_async_callback(disks.close)
        undo.push_async_callback(storage.close)
        template, kernel = await _install_base(settings, root, storage)
        boot_files = BootFiles.assemble(kernel, root / "initramfs")
        engine = await parts.open_engine(settings, root / "engine", boot_files, keep_vms=keep_vms)
        network = await open_network(settings)
        undo.push_async_callback(network.detach if keep_vms else network.close)
        if keep_vms and not network.outlives_agent:
            raise SetupError("`ramet hostagent` needs an uplink that outlives it. Set RAMET_UPLINK=veth, or none.")
        launcher = Launcher(engine, network, storage, boot_files, settings.spare_jails)
        reporter = Reporter(settings, engine, launcher.host_class)
        crew = Crew()
        if keep_vms:
            await undo.enter_async_context(crew.working(settings))
        agent = HostAgent(settings, storage, launcher, template, records if keep_vms else None, reporter, crew)
        undo.push_async_callback(agent.close)
        undo.callback(store.close)  # First, so that nothing waits long for a store that is away.
        for record in await agent.runs.adopt(inherited, launcher, agent.admission):
            records.remove(record.id)
        await launcher.reclaim()
        storage.adopted.release()
        try:
            if agent.sharing:
                agent.sharing.follow_base()
            else:
                with step("Warming up the base template"):
                    await agent.warm.keep(template.id)
            await launcher.berths.fill()
        except (DiskFull, OSError) as error:
            # The API must come up all the same, as it is how snapshots are deleted.
            console.print(f"Going on without a warm pool: {error}")
        yield Host(agent, template, engine, boot_files, engine.description, network.description)
