"""The engine alone, on the very files that Ramet restores. No HTTP, database, uplink or bookkeeping.

Whatever Ramet has ready before a create, the baseline has too: spare jails and spare block devices.
"""

import asyncio
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hostagent import host, parts
from hostagent.disks.base import Disk, Disks
from hostagent.engines.base import Berth, Engine, Vm, VmSpec
from hostagent.guest import startup
from hostagent.guest.client import Command, Guest
from hostagent.guest.kernel import BootFiles
from hostagent.network.base import Slot
from hostagent.snapshots.manifest import Layer, Manifest
from hostagent.templates.shell import write_bytes
from ramet.config import Settings
from ramet.errors import RametError
from ramet.files import MIB
from ramet.ids import new_id

T = TypeVar("T")

FIRST_COMMAND = "echo ok"
STATE_COMMAND = "head -c 4M /dev/urandom > state"
"""What makes a parent differ from its template."""
# What is prepared ahead is left alone for a while, as Ramet's pools are.
REST_S = 0.5
NO_UPLINK = Slot(0, None)


async def shell(guest: Guest, manifest: Manifest, line: str) -> None:
    command = Command(["/bin/bash", "-l", "-c", line], manifest.workload.user, manifest.workload.environment)
    if (await guest.run_quietly(command)).code != 0:
        raise RametError("The baseline's command failed.")


@dataclass(frozen=True)
class Channel:
    """The guest channel of a bare VM. Each measure returns seconds."""

    guest: Guest
    manifest: Manifest

    async def command(self) -> float:
        began = time.perf_counter()
        await shell(self.guest, self.manifest, FIRST_COMMAND)
        return time.perf_counter() - began

    async def upload(self, path: str, data: bytes) -> float:
        began = time.perf_counter()
        await write_bytes(self.guest, path, data, self.manifest.workload.user)
        return time.perf_counter() - began

    async def download(self, path: str) -> float:
        began = time.perf_counter()
        with self.guest.read_file(self.manifest.workload.user, path) as file:
            async for _ in file.chunks():
                pass
        return time.perf_counter() - began


def boot_files_of(home: Path, scratch: Path) -> BootFiles:
    return BootFiles.assemble(next(home.glob("host/kernel-*")), scratch / "initramfs")


class Baseline:
    """Each measure returns seconds. Its snapshot must stay in the home, with its memory file made."""

    def __init__(self, settings: Settings, scratch: Path, boot_files: BootFiles, engine: Engine, disks: Disks) -> None:
        self._root, self._spare_jails = settings.home / "host", settings.spare_jails
        self.scratch, self.boot_files, self.disks = scratch, boot_files, disks
        self._loop = asyncio.get_running_loop()
        self.engine = engine

    def run(self, measure: Coroutine[Any, Any, T]) -> T:
        """From the thread that drives the SDK."""
        return asyncio.run_coroutine_threadsafe(measure, self._loop).result()

    def path_of(self, layer: Layer) -> Path:
        return self._root / "layers" / layer.id

    def _scratch_file(self, stack: AsyncExitStack) -> Path:
        path = self.scratch / new_id("file-")
        stack.callback(path.unlink, missing_ok=True)
        return path

    async def _berths(self, stack: AsyncExitStack, count: int) -> list[Berth | None]:
        berths: list[Berth | None] = []
        for number in range(count):
            berths.append(berth := await self.engine.prepare(NO_UPLINK) if number < self._spare_jails else None)
            if berth:
                stack.push_async_callback(berth.close)
        await asyncio.sleep(REST_S)
        return berths

    async def open_disk(self, stack: AsyncExitStack, manifest: Manifest) -> Disk:
        layers = [self.path_of(layer) for layer in manifest.disk.layers]
        disk = await self.disks.open(layers, self._scratch_file(stack), manifest.resources.disk_mb)
        stack.push_async_callback(disk.close)
        return disk

    async def _launch(self, stack: AsyncExitStack, spec: VmSpec) -> Vm:
        vm = await self.engine.launch(spec)
        stack.push_async_callback(vm.stop)
        return vm

    async def _restore(self, stack: AsyncExitStack, manifest: Manifest, disk: Disk, berth: Berth | None) -> Vm:
        assert manifest.memory is not None
        memory = self._root / "memory" / host.boot_id() / manifest.memory.layers[-1].id
        state = self.path_of(manifest.memory.state)
        return await self._launch(stack, VmSpec(manifest.resources, memory, disk, NO_UPLINK, state, berth=berth))

    async def _answer(self, stack: AsyncExitStack, vm: Vm, manifest: Manifest, *, booting: bool = False) -> Guest:
        guest = Guest()
        stack.callback(guest.link.close)
        await vm.resume()
        if booting:
            await startup.after_boot(vm, guest, "bare")
        else:
            await guest.link.connect(vm.dial, maybe_torn=False)
            await guest.wake("bare")
        await shell(guest, manifest, FIRST_COMMAND)
        return guest

    @contextmanager
    def channel(self, manifest: Manifest) -> Iterator[Channel]:
        stack = AsyncExitStack()

        async def start() -> Guest:
            vm = await self._restore(stack, manifest, await self.open_disk(stack, manifest), None)
            return await self._answer(stack, vm, manifest)

        try:
            yield Channel(self.run(start()), manifest)
        finally:
            self.run(stack.aclose())

    async def device_save(self, manifest: Manifest) -> float:
        """Stopping, saving and continuing a VM that has changed next to no memory."""
        async with AsyncExitStack() as stack:
            vm = await self._restore(stack, manifest, await self.open_disk(stack, manifest), None)
            await vm.resume()
            await asyncio.sleep(REST_S)
            await vm.prepare_save()
            began = time.perf_counter()
            await vm.pause()
            await vm.save(self._scratch_file(stack))
            await vm.resume()
            return time.perf_counter() - began

    async def cold_boot(self, manifest: Manifest) -> float:
        async with AsyncExitStack() as stack:
            (berth,) = await self._berths(stack, 1)
            with (zeros := self._scratch_file(stack)).open("xb") as file:
                file.truncate(manifest.resources.memory_mb * MIB)
            began = time.perf_counter()
            disk = await self.open_disk(stack, manifest)
            spec = VmSpec(manifest.resources, zeros, disk, NO_UPLINK, self.boot_files, berth=berth)
            await self._answer(stack, await self._launch(stack, spec), manifest, booting=True)
            return time.perf_counter() - began

    async def restore_started_ahead(self, manifest: Manifest) -> float:
        """Prepared just as the warm pool prepares its VMs."""
        async with AsyncExitStack() as stack:
            vm = await self._restore(stack, manifest, await self.open_disk(stack, manifest), None)
            await startup.rehearse(vm, manifest.workload)
            await asyncio.sleep(REST_S)
            began = time.perf_counter()
            await self._answer(stack, vm, manifest)
            return time.perf_counter() - began

    async def load(self, manifest: Manifest) -> float:
        """Only what the engine itself must do: its process is running, and its disk is open."""
        async with AsyncExitStack() as stack:
            disk = await self.open_disk(stack, manifest)
            berth = await self.engine.prepare(NO_UPLINK)
            assert berth is not None
            stack.push_async_callback(berth.close)
            await asyncio.sleep(REST_S)
            began = time.perf_counter()
            await self._answer(stack, await self._restore(stack, manifest, disk, berth), manifest)
            return time.perf_counter() - began

    async def restore(self, manifest: Manifest, count: int) -> float:
        async def one(berth: Berth | None) -> None:
            vm = await self._restore(stack, manifest, await self.open_disk(stack, manifest), berth)
            await self._answer(stack, vm, manifest)

        async with AsyncExitStack() as stack:
            berths = await self._berths(stack, count)
            began = time.perf_counter()
            async with asyncio.TaskGroup() as all_at_once:
                for berth in berths:
                    all_at_once.create_task(one(berth))
            return time.perf_counter() - began


@contextmanager
def open_baseline(settings: Settings, scratch: Path) -> Iterator[Baseline]:
    """Its event loop has a thread of its own, so that spares are made between samples and not during the next."""
    loop, undo = asyncio.new_event_loop(), AsyncExitStack()

    async def assemble() -> Baseline:
        boot_files = boot_files_of(settings.home, scratch)
        disks = parts.open_disks(settings, scratch / "disks")
        undo.push_async_callback(disks.close)
        await disks.reclaim()
        engine = await parts.open_engine(settings, scratch / "engine", boot_files)
        return Baseline(settings, scratch, boot_files, engine, disks)

    async def close() -> None:
        # After Ctrl-C a measure is still under way, and holds VMs and devices.
        measures = [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]
        for task in measures:
            task.cancel()
        await asyncio.gather(*measures, return_exceptions=True)
        await undo.aclose()

    thread = threading.Thread(target=loop.run_forever, name="baseline")
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(assemble(), loop).result()
    finally:
        try:
            asyncio.run_coroutine_threadsafe(close(), loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
