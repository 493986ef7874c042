"""A fork as each engine's own manual has it: a full snapshot, a copy of the disk, and restores."""

import asyncio
import json
import socket
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from qemu.qmp import QMPClient

from hostagent.disks.qcow2 import Qcow2Disk, Qcow2Disks
from hostagent.engines import qemu_command
from hostagent.engines.base import VmSpec
from hostagent.engines.firecracker import requests
from hostagent.engines.firecracker.jail import Jail
from hostagent.engines.firecracker.vm import FirecrackerVm
from hostagent.engines.process import VmProcess
from hostagent.guest.client import Guest
from hostagent.guest.link import Dial
from hostagent.programs import run
from hostagent.snapshots.manifest import Manifest
from ramet.cli.bench.baseline import FIRST_COMMAND, NO_UPLINK, REST_S, STATE_COMMAND, Baseline, shell
from ramet.errors import RametError

_POLL_S = 0.005

Restore = Callable[[], Awaitable[Dial]]
Save = Callable[[], Awaitable[Restore]]


class StockWay(ABC):
    def __init__(self, bare: Baseline, manifest: Manifest) -> None:
        self._bare, self._manifest = bare, manifest
        self.image = bare.scratch / "stock-image"

    @abstractmethod
    async def _boot(self, stack: AsyncExitStack, disk: Path) -> tuple[Dial, Save]:
        """A running VM. What `Save` gives starts a child of it. The disk's directory is for their files."""

    async def _answer(self, stack: AsyncExitStack, dial: Dial, command: str) -> Guest:
        guest = Guest()
        stack.callback(guest.link.close)
        await guest.link.connect(dial, maybe_torn=False)
        await guest.wake("stock")
        await shell(guest, self._manifest, command)
        return guest

    async def fork(self, count: int) -> float:
        async def child(restore: Restore) -> None:
            await self._answer(stack, await restore(), FIRST_COMMAND)

        async with AsyncExitStack() as stack:
            disk = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._bare.scratch)), "parent")
            await run("cp", self.image, disk)
            dial, save = await self._boot(stack, disk)
            parent = await self._answer(stack, dial, STATE_COMMAND)
            await run("sync", disk)
            await asyncio.sleep(REST_S)
            began = time.perf_counter()
            await parent.freeze()
            restore = await save()
            async with asyncio.TaskGroup() as all_at_once:
                for _ in range(count):
                    all_at_once.create_task(child(restore))
            return time.perf_counter() - began


class _Qemu(StockWay):
    """Ordinary memory, and a migration to a file. The disk is copied once, and each child has an overlay on that."""

    async def _launch(self, stack: AsyncExitStack, disk: Qcow2Disk, state: Path | None) -> tuple[QMPClient, Dial]:
        directory = Path(tempfile.mkdtemp(dir=disk.upper.parent))
        spec = VmSpec(self._manifest.resources, Path(), disk, NO_UPLINK, state or self._bare.boot_files)
        (monitor, monitor_end), (port, port_end) = _connected(stack), _connected(stack)
        incoming = stack.enter_context(state.open("rb")).fileno() if state else None
        fds = qemu_command.Descriptors(monitor, port, incoming)
        command = qemu_command.command(spec, "kvm" if self._bare.engine.identity.accelerator == "kvm" else "tcg", fds)
        at = command.index("-object") + 1
        command[at] = json.dumps(
            {"qom-type": "memory-backend-ram", "id": "ram", "size": json.loads(command[at])["size"]}
        )
        passed = [fd for fd in (monitor, port, incoming) if fd is not None]
        process = VmProcess.start(directory, command, outlives_agent=False, pass_fds=passed)
        qmp = QMPClient()
        stack.push_async_callback(_hang_up, qmp)
        stack.push_async_callback(process.kill)
        await qmp.connect(monitor_end)
        while (await _ask(qmp, "query-status"))["status"] == "inmigrate":
            await asyncio.sleep(_POLL_S)
        await qmp.execute("cont")

        async def dial() -> socket.socket:
            if port_end.fileno() < 0 or process.exited.done():
                raise await process.gone("QEMU")
            return port_end

        return qmp, dial

    async def _boot(self, stack: AsyncExitStack, disk: Path) -> tuple[Dial, Save]:
        disks, size_mb = Qcow2Disks(), self._manifest.resources.disk_mb
        flat = Qcow2Disk(disks, "", [], disk, size_mb)
        flat.blockdevs[0]["backing"] = None
        qmp, dial = await self._launch(stack, flat, None)
        await qmp.execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        state, copy = disk.with_name("state"), disk.with_name("copy")

        async def restore() -> Dial:
            upper = Path(tempfile.mkdtemp(dir=disk.parent), "upper")
            overlay = await disks.open([copy], upper, size_mb)
            assert isinstance(overlay, Qcow2Disk)
            return (await self._launch(stack, overlay, state))[1]

        async def save() -> Restore:
            await qmp.execute("stop")
            with state.open("wb") as file:
                qmp.send_fd_scm(file.fileno())
                await qmp.execute("getfd", {"fdname": "state"})
            await qmp.execute("migrate", {"uri": "fd:state"})
            while (status := (await _ask(qmp, "query-migrate"))["status"]) != "completed":
                if status == "failed":
                    raise RametError("QEMU could not write a full snapshot.")
                await asyncio.sleep(_POLL_S)
            await run("cp", disk, copy)
            await qmp.execute("cont")
            return restore

        return dial, save


def _connected(stack: AsyncExitStack) -> tuple[int, socket.socket]:
    """A listener for QEMU, and our end of the connection that waits on it."""
    listener, ours = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
    listener.bind("")
    listener.listen()
    ours.connect(listener.getsockname())
    ours.setblocking(False)
    return listener.fileno(), ours


async def _ask(qmp: QMPClient, question: str) -> Any:
    return await qmp.execute(question)


async def _hang_up(qmp: QMPClient) -> None:
    with suppress(Exception):  # It reports how the connection ended, which is by our own hand.
        await qmp.disconnect()


class _Firecracker(StockWay):
    """A raw file as the disk, of which each child needs a copy. `cp` makes a reflink where it can."""

    async def _jailed(self, stack: AsyncExitStack, disk: Path) -> tuple[Jail, FirecrackerVm]:
        jail = await self._bare.engine.prepare(NO_UPLINK)
        assert isinstance(jail, Jail)
        stack.push_async_callback(jail.close)
        jail.lend(disk, requests.DISK, must_share=True)
        disk.chmod(0o666)  # In a directory that is root's alone.
        return jail, FirecrackerVm(jail, self._manifest.resources)

    async def _boot(self, stack: AsyncExitStack, disk: Path) -> tuple[Dial, Save]:
        (jail, vm), files = await self._jailed(stack, disk), self._bare.boot_files
        assert files.uncompressed_kernel is not None
        jail.lend(files.uncompressed_kernel, requests.KERNEL)
        jail.lend(files.initramfs, requests.INITRAMFS)
        for request in (*requests.boot(self._manifest.resources, requests.Limits()), requests.PAUSE):
            await jail.call(request)
        await vm.resume()
        copy = disk.with_name("copy")

        async def restore() -> Dial:
            await run("cp", copy, own := Path(tempfile.mkdtemp(dir=disk.parent), "disk"))
            other, child = await self._jailed(stack, own)
            other.lend(jail.directory / "root" / requests.SAVED_STATE, requests.LOADED_STATE)
            other.lend(jail.directory / "root" / requests.SAVED_MEMORY, requests.LOADED_MEMORY, must_share=True)
            await other.call(requests.restore(requests.Limits())[0])
            await child.resume()
            return child.dial

        async def save() -> Restore:
            await vm.pause()
            await jail.call(requests.save(full=True, can_skip_sync=jail.release.can_skip_sync))
            await run("cp", disk, copy)
            await vm.resume()
            return restore

        return vm.dial, save


async def prepare(bare: Baseline, manifest: Manifest) -> StockWay:
    """Makes one flat file of the snapshot's disk."""
    on_qemu = bare.engine.identity.name == "qemu"
    way = _Qemu(bare, manifest) if on_qemu else _Firecracker(bare, manifest)
    layers = [bare.path_of(layer) for layer in manifest.disk.layers]
    if isinstance(bare.disks, Qcow2Disks):
        await bare.disks.squash(layers, 0, way.image, manifest.resources.disk_mb)
        return way
    async with AsyncExitStack() as stack:
        device = (await bare.open_disk(stack, manifest)).device
        assert device is not None
        if on_qemu:
            await run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", device, way.image)
        else:
            await run("dd", f"if={device}", f"of={way.image}", "bs=1M", "conv=sparse")
    return way
