"""The engine alone, on the very files that Ramet restores. No HTTP, database, network slot or bookkeeping."""

import asyncio
import time
from contextlib import AsyncExitStack
from pathlib import Path

from hostagent import host
from hostagent.bare import BareHost, BareVm
from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.engines.qemu import QemuEngine
from hostagent.engines.qemu_command import Accelerator
from hostagent.guest import startup
from hostagent.guest.client import Command
from hostagent.guest.kernel import BootFiles
from hostagent.snapshots.manifest import Layer, Manifest
from hostagent.snapshots.repository import KIND
from ramet.blobs.directory import DirectoryStore
from ramet.blobs.format import Blob
from ramet.errors import RametError

FIRST_COMMAND = "echo ok"


def stored_manifests(home: Path) -> list[Manifest]:
    store = DirectoryStore(home / "blobs")
    return [Manifest.decode(name, b"".join(Blob(store, f"{KIND}/{name}").chunks())) for name in store.names(KIND)]


class Baseline:
    """Each measure returns seconds. The snapshot must stay in `home`, with its memory file made."""

    def __init__(self, home: Path, manifest: Manifest, scratch: Path) -> None:
        assert manifest.memory is not None
        self._root, self._manifest, self._memory = home / "host", manifest, manifest.memory
        self._scratch = scratch
        self._disks = Qcow2Disks()
        engine = manifest.memory.host_class.engine
        accelerator: Accelerator = "kvm" if engine.accelerator == "kvm" else "tcg"
        self._host = BareHost(QemuEngine(accelerator, engine.version, scratch / "engine"), self._disks, scratch)

    def _path(self, layer: Layer) -> Path:
        return self._root / "layers" / layer.id

    async def _launch(self, stack: AsyncExitStack, boot: BootFiles | None = None) -> BareVm:
        layers = [self._path(layer) for layer in self._manifest.disk.layers]
        memory = None if boot else self._root / "memory" / host.boot_id() / self._memory.layers[-1].id
        launch = self._host.launch(self._manifest.resources, layers, boot or self._path(self._memory.state), memory)
        return await stack.enter_async_context(launch)

    async def _answer(self, bare: BareVm, *, booting: bool = False) -> None:
        await bare.vm.resume()
        if booting:
            await startup.after_boot(bare.vm, bare.guest, "bare")
        else:
            await bare.guest.link.connect(bare.vm.dial, maybe_torn=False)
            await bare.guest.wake("bare")
        workload = self._manifest.workload
        command = Command(["/bin/bash", "-l", "-c", FIRST_COMMAND], workload.user, workload.environment)
        if (await bare.guest.run_quietly(command)).code != 0:
            raise RametError("The baseline's command failed.")

    async def cold_boot(self) -> float:
        boot = BootFiles.assemble(next(self._root.glob("kernel-*")), self._scratch / "initramfs")
        async with AsyncExitStack() as stack:
            began = time.perf_counter()
            await self._answer(await self._launch(stack, boot), booting=True)
            return time.perf_counter() - began

    async def restore_started_ahead(self) -> float:
        """Prepared just as the warm pool prepares its VMs, and left alone for a while, as those are."""
        async with AsyncExitStack() as stack:
            bare = await self._launch(stack)
            await startup.rehearse(bare.vm, self._manifest.workload)
            await asyncio.sleep(0.5)
            began = time.perf_counter()
            await self._answer(bare)
            return time.perf_counter() - began

    async def restore(self, count: int) -> float:
        async def one() -> None:
            await self._answer(await self._launch(stack))

        async with AsyncExitStack() as stack:
            began = time.perf_counter()
            async with asyncio.TaskGroup() as all_at_once:
                for _ in range(count):
                    all_at_once.create_task(one())
            return time.perf_counter() - began
