"""A VM in a jailed Firecracker."""

import asyncio
import socket
from contextlib import suppress
from pathlib import Path

from hostagent.disks.base import Disk
from hostagent.engines.base import SwappableVm, VmSpec
from hostagent.engines.firecracker import requests
from hostagent.engines.firecracker.jail import Jail
from hostagent.engines.firecracker.requests import Limits
from hostagent.guest.kernel import BootFiles
from hostagent.memory.layer import Pages
from hostagent.memory.sparse import SparsePages
from ramet.errors import InvalidRequest, RametError, SetupError
from ramet.files import MIB
from ramet.tasks import Background
from ramet.wire import Resources

GUESTD_PORT = 52
MAX_STATE_BYTES = 16 * MIB
REDIAL_PAUSE_S = 0.02
_MAX_GREETING_BYTES = 32


def _device(disk: Disk) -> Path:
    if disk.device is None:
        raise SetupError("Firecracker reads only raw disks. Set RAMET_DISKS=overlaybd.")
    return disk.device


class FirecrackerVm(SwappableVm):
    returns_freed_pages = True

    def __init__(self, jail: Jail, resources: Resources) -> None:
        self._jail, self._resources = jail, resources
        self.name, self.process = jail.name, jail.process
        self._running = asyncio.Event()
        self._connection: socket.socket | None = None
        self._pages: SparsePages | None = None
        self._background = Background()
        # Firecracker forgets which pages are dirty once it has written them. This file is there from before that
        # until we know that the writing went well, which a later agent needs to know too.
        self._in_doubt = jail.directory / "dirty-pages-in-doubt"
        self.process.exited.add_done_callback(lambda _: self._running.set())  # So that `dial` finds out.

    async def start(self, spec: VmSpec, limits: Limits) -> None:
        jail = self._jail
        jail.limit(spec.resources)
        jail.lend_device(_device(spec.disk), requests.DISK)
        if isinstance(spec.start, BootFiles):
            if spec.start.uncompressed_kernel is None:
                raise SetupError("Firecracker needs Ramet's own guest kernel. Set RAMET_IMAGES: see docs/images.md.")
            if spec.resources.cpu_count > requests.MAX_CPUS:
                raise InvalidRequest(f"cpuCount cannot be over {requests.MAX_CPUS}, which is Firecracker's limit.")
            jail.lend(spec.start.uncompressed_kernel, requests.KERNEL)
            jail.lend(spec.start.initramfs, requests.INITRAMFS)
            steps = [*requests.boot(spec.resources, limits), requests.PAUSE]
        else:
            jail.lend(spec.start, requests.LOADED_STATE)
            jail.lend(spec.memory, requests.LOADED_MEMORY, must_share=True)
            steps = requests.restore(limits)
        for request in steps:
            await jail.call(request)
        jail.remove(requests.KERNEL, requests.INITRAMFS, requests.LOADED_STATE, requests.LOADED_MEMORY)
        # A move between cgroups takes the kernel a grace period, so nobody waits for it.
        self._background.start("confining a VM's timer", asyncio.to_thread(jail.cgroup.take_timer_thread, self.pid))

    async def take_over(self, disk: Disk) -> None:
        await self._unless_stopped(self._background, self._take_over(disk))

    async def _take_over(self, disk: Disk) -> None:
        if (await self._jail.call(requests.DESCRIBE))["state"] == "Running":
            self._running.set()
        else:
            await self.swap_disk(disk)  # The last agent may have died halfway through a swap.

    async def resume(self) -> None:
        if not self._running.is_set() or self.process.exited.done():
            await self._jail.call(requests.RESUME)
            self._running.set()

    async def pause(self) -> None:
        if not self.process.exited.done():
            self._running.clear()
        await self._jail.call(requests.PAUSE)

    async def prepare_save(self) -> None:
        pass

    async def save(self, state: Path) -> Pages:
        # A diff is written into the file that the unconfirmed ones before it are still in.
        request = requests.save(full=self._in_doubt.exists(), can_skip_sync=self._jail.release.can_skip_sync)
        self._in_doubt.touch()
        try:
            await self._jail.call(request)
        finally:
            # The guest has been told that its connection is gone, but Firecracker leaves our end open.
            if self._connection:
                with suppress(OSError):
                    self._connection.shutdown(socket.SHUT_RDWR)
        self._in_doubt.unlink()
        with self._jail.open(requests.SAVED_STATE) as saved:
            data = saved.read(MAX_STATE_BYTES)
        try:
            state.write_bytes(data)
        except FileNotFoundError as error:
            raise RametError(f"Cannot write {state}: {error.strerror}.") from None
        self._close_pages()
        self._pages = SparsePages(self._jail.open(requests.SAVED_MEMORY), self._resources.memory_mb * MIB)
        return self._pages

    def confirm_save(self) -> None:
        self._jail.remove(requests.SAVED_MEMORY)
        self._close_pages()

    def _close_pages(self) -> None:
        pages, self._pages = self._pages, None
        if pages:  # Closing a removed file frees its blocks, which takes a while.
            self._background.start("dropping a memory diff", asyncio.to_thread(pages.close))

    async def swap_disk(self, disk: Disk) -> None:
        self._jail.lend_device(_device(disk), requests.DISK)
        await self._jail.call(requests.REOPEN_DISK)

    async def dial(self) -> socket.socket:
        while True:
            await self._running.wait()
            try:
                connection = self._connection = self._jail.connect(requests.VSOCK)
            except (ConnectionError, FileNotFoundError) as error:
                raise await self._jail.lost() from error
            try:
                if await _reaches_guestd(connection):
                    return connection
            except BaseException:
                connection.close()
                raise
            connection.close()
            await asyncio.sleep(REDIAL_PAUSE_S)

    async def exited(self) -> str:
        return await self._jail.ending()

    async def stop(self) -> None:
        self._close_pages()
        await self._jail.close()
        await self._background.wait()


async def _reaches_guestd(connection: socket.socket) -> bool:
    """Firecracker hangs up if nothing in the guest listens yet."""
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError):
        await loop.sock_sendall(connection, b"CONNECT %d\n" % GUESTD_PORT)
        # The line comes in one piece. Whatever else is read with it comes before a WELCOME, and so is of no use.
        return (await loop.sock_recv(connection, _MAX_GREETING_BYTES)).startswith(b"OK ")
    return False
