"""Unmodified QEMU with its `microvm` machine, on KVM or emulated.

QEMU saves only device state. Memory is a private mapping of a file, and we read its written pages from outside.
"""

import asyncio
import ctypes
import errno
import fcntl
import os
import platform
import re
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from qemu.qmp import ExecuteError, QMPClient, QMPError

from hostagent.disks.base import Disk
from hostagent.disks.qcow2 import Qcow2Disk
from hostagent.engines.base import Engine, Vm, VmSpec
from hostagent.engines.private_pages import PrivatePages
from hostagent.engines.process import VmProcess, ended_unseen
from hostagent.engines.qemu_command import MACHINE_VERSION, Accelerator, Descriptors, command, program
from hostagent.memory.layer import Pages
from hostagent.programs import run
from hostagent.snapshots.manifest import EngineIdentity, HostClass
from ramet.errors import RametError, SandboxGone, SetupError, explain
from ramet.files import MIB
from ramet.ids import new_id
from ramet.tasks import Background
from ramet.wire import Resources

T = TypeVar("T")

MONITOR_TIMEOUT_S = 30
STALL_RETRY_S = 1
# In each VM's directory: two sockets, and a note of the memory file that it maps.
_MONITOR, _GUEST, _MAPPED = "monitor.sock", "guest.sock", "mapped"
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42

_libc = ctypes.CDLL(None)


class _Refused(RametError):
    pass


def _disk_full() -> RametError:
    return explain(OSError(errno.ENOSPC, ""))


def _raise_if_full(half_written: Path) -> None:
    """Of a state file that it could not write, QEMU says only "An IO error has occurred". Writing on tells why."""
    try:
        with half_written.open("ab") as file:
            file.write(bytes(MIB))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _disk_full() from error


def _pipe_holding(data: bytes) -> int:
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as pipe:
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, len(data))
        pipe.write(data)
    return reader


@contextmanager
def _no_huge_pages() -> Iterator[None]:
    """For processes started meanwhile. QEMU asks for them, and each part of it that is touched then takes 2 MiB."""
    zeros = [ctypes.c_ulong(0)] * 3
    before = _libc.prctl(_PR_GET_THP_DISABLE, ctypes.c_ulong(0), *zeros)
    _libc.prctl(_PR_SET_THP_DISABLE, ctypes.c_ulong(1), *zeros)
    try:
        yield
    finally:
        _libc.prctl(_PR_SET_THP_DISABLE, ctypes.c_ulong(before > 0), *zeros)


class QemuVm(Vm):
    def __init__(self, name: str, directory: Path, sockets: int, resources: Resources) -> None:
        self.name, self._directory, self._resources = name, directory, resources
        # By way of the engine directory's descriptor, since a socket's path may have only 107 bytes.
        self._sockets = Path(f"/proc/self/fd/{sockets}/{name}")
        self._first_connection: socket.socket | None = None
        self._qmp = QMPClient()
        self._background = Background()
        self._should_run = False

    def _listen(self, name: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(str(self._sockets / name))
            listener.listen()
        except OSError:
            listener.close()
            raise
        return listener

    async def start(self, spec: VmSpec, accelerator: Accelerator, arch: str, *, outlives_agent: bool) -> None:
        self._directory.mkdir()
        (self._directory / _MAPPED).write_text(f"{spec.memory.stat().st_ino} {spec.memory.name}")
        with ExitStack() as inherited:
            monitor, guest = (inherited.enter_context(self._listen(name)) for name in (_MONITOR, _GUEST))
            # Connected before the state is loaded, so that a restored guest never sees its port unplugged.
            self._first_connection = self._connect(_GUEST)
            state = None
            if isinstance(spec.start, Path):
                state = _pipe_holding(spec.start.read_bytes())
                inherited.callback(os.close, state)
            fds = Descriptors(monitor.fileno(), guest.fileno(), state)
            passed = [fd for fd in (fds.monitor, fds.guest_listener, state, spec.slot.tap_fd) if fd is not None]
            line = command(spec, accelerator, fds, arch)
            with _no_huge_pages():
                self.process = VmProcess.start(self._directory, line, outlives_agent=outlives_agent, pass_fds=passed)
        await self._attach(spec.disk)
        while state is not None and (await self._execute("query-status"))["status"] == "inmigrate":
            await asyncio.sleep(0.001)

    async def take_over(self, process: VmProcess, disk: Disk) -> None:
        self.process = process
        await self._unless_stopped(self._background, self._take_over(disk))

    async def _take_over(self, disk: Disk) -> None:
        await self._attach(disk)
        if isinstance(disk, Qcow2Disk):
            await disk.find_top()

    async def _attach(self, disk: Disk) -> None:
        self._disk = disk
        inode, _, name = (self._directory / _MAPPED).read_text().partition(" ")
        self._memory = PrivatePages(self.pid, name, int(inode), self._resources.memory_mb * MIB, self._directory)
        with ExitStack() as on_failure:
            try:
                async with self.process.timeout(MONITOR_TIMEOUT_S):
                    await self._qmp.connect(on_failure.enter_context(self._connect(_MONITOR)))
            except (QMPError, OSError) as error:
                raise await self._lost() from error
            on_failure.pop_all()
        self._background.start("watching a VM's events", self._watch_events())
        if isinstance(disk, Qcow2Disk):
            disk.monitor = self._execute

    async def _execute(self, name: str, arguments: dict[str, Any] | None = None, *, may_wait: bool = False) -> Any:
        try:
            async with nullcontext() if may_wait else self.process.timeout(MONITOR_TIMEOUT_S):
                return await self._qmp.execute(name, arguments)
        except ExecuteError as error:
            if os.strerror(errno.ENOSPC) in str(error):
                raise _disk_full() from error
            raise _Refused(f"QEMU refused {name}: {error}") from error
        except (QMPError, TimeoutError) as error:
            raise await self._lost() from error

    async def _lost(self) -> SandboxGone:
        """Without its monitor a VM is in no known state. Mostly it has just died."""
        await asyncio.wait([self.process.exited], timeout=1)
        await self.process.kill()
        return await self.process.gone("QEMU")

    async def _watch_events(self) -> None:
        async for event in self._qmp.events:
            details: Any = event.get("data")
            if event["event"] == "BLOCK_IO_ERROR" and details["action"] == "stop" and not self.stalled:
                self.stalled = _disk_full()
                self._background.start("waiting for disk space", self._retry_until_written())
                if self.on_stall:
                    self.on_stall(self.stalled)

    async def _retry_until_written(self) -> None:
        """QEMU stops a VM whose write found the host's disk full, and tries the write again when it is resumed."""
        with suppress(SandboxGone):
            while self.stalled:
                if self._should_run:
                    await self._execute("cont")
                await asyncio.sleep(STALL_RETRY_S)
                if (await self._execute("query-status"))["running"]:
                    self.stalled = None

    async def resume(self) -> None:
        if not self._should_run:
            self._should_run = True
            await self._execute("cont")

    async def pause(self) -> None:
        # QEMU stops only once its reads have ended. One that waits for the blob store must not cost the VM its life.
        await self._disk.finish_reads()
        self._should_run = False
        await self._execute("stop", may_wait=self._disk.reads_can_wait)

    async def prepare_save(self) -> None:
        await self._with_memory(lambda memory: memory.prepare())

    async def save(self, state: Path) -> Pages:
        # Despite its name this needs no Xen. It is the one command that saves devices without RAM.
        try:
            await self._execute("xen-save-devices-state", {"filename": str(state), "live": False})
        except _Refused:
            await asyncio.to_thread(_raise_if_full, state)
            raise
        return await self._with_memory(lambda memory: memory.copy())

    def confirm_save(self) -> None:
        """A page stays private once written, so every save has all those since the launch."""

    async def _with_memory(self, work: Callable[[PrivatePages], T]) -> T:
        try:
            return await asyncio.to_thread(work, self._memory)
        except (ProcessLookupError, FileNotFoundError) as error:
            raise await self._lost() from error

    def _connect(self, name: str) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(str(self._sockets / name))
        except OSError:
            connection.close()
            raise
        return connection

    async def dial(self) -> socket.socket:
        first, self._first_connection = self._first_connection, None
        try:
            return first or self._connect(_GUEST)
        except OSError as error:
            raise await self._lost() from error

    async def exited(self) -> str:
        return await self.process.ending("QEMU")

    async def stop(self) -> None:
        if hasattr(self, "process"):
            await self.process.kill()
        await self._background.close()
        with suppress(Exception):  # It reports how the connection ended, which is by our own hand.
            await self._qmp.disconnect()
        if self._first_connection:
            self._first_connection.close()
        shutil.rmtree(self._directory, ignore_errors=True)


class QemuEngine(Engine):
    def __init__(self, accelerator: Accelerator, version: str, directory: Path, *, keep_vms: bool, arch: str) -> None:
        self._accelerator, self._directory, self._keep_vms, self._arch = accelerator, directory, keep_vms, arch
        directory.mkdir(parents=True, exist_ok=True)
        self._sockets = os.open(directory, os.O_PATH)
        self._inherited = list(directory.iterdir())
        self._survivors = VmProcess.survivors(self._inherited)
        self.identity = EngineIdentity(name="qemu", version=version, accelerator=accelerator, machine=MACHINE_VERSION)
        self.description = f"QEMU {version}"

    @classmethod
    async def open(
        cls, accelerator: Accelerator, directory: Path, *, keep_vms: bool = False, arch: str = "x86_64"
    ) -> Self:
        """With `keep_vms`, VMs outlive this process. Guests of another `arch` are emulated, and only for booting."""
        return cls(accelerator, await installed_version(arch), directory, keep_vms=keep_vms, arch=arch)

    async def launch(self, spec: VmSpec) -> Vm:
        name = new_id()
        vm = QemuVm(name, self._directory / name, self._sockets, spec.resources)
        try:
            await vm.start(spec, self._accelerator, self._arch, outlives_agent=self._keep_vms)
        except BaseException:
            await vm.stop()
            raise
        return vm

    def check_survived(self, name: str) -> None:
        if self._directory / name not in self._survivors:
            raise ended_unseen(self._directory / name)

    async def adopt(self, name: str, resources: Resources, disk: Disk, engine: EngineIdentity) -> Vm:
        directory = self._directory / name
        vm = QemuVm(name, directory, self._sockets, resources)
        await vm.take_over(self._survivors[directory], disk)
        self._inherited.remove(directory)
        return vm

    async def reclaim(self) -> None:
        for directory in self._inherited:
            if directory in self._survivors:
                await self._survivors[directory].kill()
            shutil.rmtree(directory)
        self._inherited, self._survivors = [], {}

    def needs(self, host: HostClass) -> dict[str, object]:
        # QEMU's state does not depend on the host's kernel. `microvm` is an unversioned machine, so it may change in
        # any release but a bug-fix one. An emulated guest's clock runs on the host's TSC, which ties it to the CPU too.
        return {
            "architecture": host.architecture,
            "engine": f"{host.engine.name} {'.'.join(host.engine.version.split('.')[:2])}",
            "accelerator": host.engine.accelerator,
            "machine version": host.engine.machine,
            "CPU": host.cpu_model,
        }


async def installed_version(arch: str = "x86_64") -> str:
    if platform.machine() != "x86_64":
        raise SetupError(
            f"The QEMU engine runs only on x86_64, and this host is {platform.machine()}. Set RAMET_ENGINE=firecracker."
        )
    banner = await run(program(arch), "--version")
    found = re.search(r"version (\d+\.\d+\.\d+)", banner)
    if not found:
        raise RametError(f"{program(arch)} --version printed no version: {banner}")
    return found[1]
