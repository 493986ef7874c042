"""Unmodified QEMU with its `microvm` machine, on KVM or emulated.

QEMU saves only device state. Memory is a private mapping of a file, and we read its written pages from outside.
"""

import asyncio
import errno
import fcntl
import os
import re
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from qemu.qmp import ExecuteError, QMPClient, QMPError

from hostagent.disks.qcow2 import Qcow2Disk
from hostagent.engines.base import Engine, Vm, VmSpec
from hostagent.engines.private_pages import PrivatePages
from hostagent.engines.qemu_command import MACHINE_VERSION, PROGRAM, Accelerator, Descriptors, command
from hostagent.memory.layer import Pages
from hostagent.programs import Child, run
from hostagent.snapshots.manifest import EngineIdentity, HostClass
from ramet.errors import RametError, SandboxGone, explain
from ramet.ids import new_id
from ramet.tasks import Background

T = TypeVar("T")

MONITOR_TIMEOUT_S = 30
STALL_RETRY_S = 1


def _disk_full() -> RametError:
    return explain(OSError(errno.ENOSPC, ""))


def _pipe_holding(data: bytes) -> int:
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as pipe:
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, len(data))
        pipe.write(data)
    return reader


class QemuVm(Vm):
    def __init__(self, spec: VmSpec, sockets: int, scratch: Path) -> None:
        self._spec = spec
        self._scratch = scratch
        # By way of the directory's descriptor, since a socket's path may have only 107 bytes.
        self._socket_path = Path(f"/proc/self/fd/{sockets}/{new_id()}.sock")
        self._first_connection: socket.socket | None = None
        self._child: Child | None = None
        self._qmp = QMPClient()
        self._background = Background()
        self._should_run = False

    async def start(self, accelerator: Accelerator) -> None:
        ours, theirs = socket.socketpair()
        with ExitStack() as inherited, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            inherited.enter_context(theirs)
            listener = inherited.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(self._socket_path))
            listener.listen()
            # Connected before the state is loaded, so that a restored guest never sees its port unplugged.
            self._first_connection = self._connect()
            state = None
            if isinstance(self._spec.start, Path):
                state = _pipe_holding(self._spec.start.read_bytes())
                inherited.callback(os.close, state)
            fds = Descriptors(theirs.fileno(), listener.fileno(), state)
            passed = [fd for fd in (fds.monitor, fds.guest_listener, state, self._spec.slot.tap_fd) if fd is not None]
            self._child = Child(command(self._spec, accelerator, fds), pass_fds=passed)
            on_failure.pop_all()
        self.pid = self._child.pid
        self._memory = PrivatePages(self.pid, self._spec.memory, self._scratch)
        with suppress(OSError):
            # If the host runs out of memory, one VM should go, and not the agent with all of them.
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("500")
        try:
            async with asyncio.timeout(MONITOR_TIMEOUT_S):
                await self._qmp.connect(ours)
        except (QMPError, TimeoutError) as error:
            ours.close()
            raise await self._lost() from error
        self._background.start("watching a VM's events", self._watch_events())
        while state is not None and (await self._execute("query-status"))["status"] == "inmigrate":
            await asyncio.sleep(0.001)
        assert isinstance(self._spec.disk, Qcow2Disk)
        self._spec.disk.monitor = self._execute

    async def _execute(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        try:
            async with asyncio.timeout(MONITOR_TIMEOUT_S):
                return await self._qmp.execute(name, arguments)
        except ExecuteError as error:
            if os.strerror(errno.ENOSPC) in str(error):
                raise _disk_full() from error
            raise RametError(f"QEMU refused {name}: {error}") from error
        except (QMPError, TimeoutError) as error:
            raise await self._lost() from error

    async def _lost(self) -> SandboxGone:
        """Without its monitor a VM is in no known state. Mostly it has just died."""
        assert self._child is not None
        await asyncio.wait([self._child.exited], timeout=1)
        await self._child.kill()
        return SandboxGone(await self.exited())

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
        self._should_run = False
        await self._execute("stop")

    async def prepare_save(self) -> None:
        await self._with_memory(lambda memory: memory.prepare())

    async def save(self, state: Path) -> Pages:
        # Despite its name this needs no Xen. It is the one command that saves devices without RAM.
        await self._execute("xen-save-devices-state", {"filename": str(state), "live": False})
        return await self._with_memory(lambda memory: memory.copy())

    async def _with_memory(self, work: Callable[[PrivatePages], T]) -> T:
        try:
            return await asyncio.to_thread(work, self._memory)
        except (ProcessLookupError, FileNotFoundError) as error:
            raise await self._lost() from error

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(str(self._socket_path))
        except OSError:
            connection.close()
            raise
        return connection

    async def dial(self) -> socket.socket:
        first, self._first_connection = self._first_connection, None
        try:
            return first or self._connect()
        except OSError as error:
            raise await self._lost() from error

    async def exited(self) -> str:
        assert self._child is not None
        status = await self._child.wait()
        if status < 0:
            hint = ", as the host's kernel does when it runs out of memory" if status == -9 else ""
            return f"its VM was killed by signal {-status}{hint}"
        lines = [line for line in self._child.output.splitlines() if line.strip() and "waiting for conn" not in line]
        last_words = [line for line in lines if "guestd:" in line or "Kernel panic" in line] or lines[-3:]
        said = re.sub(r"[^ -~]", "?", " / ".join(last_words))[-600:]
        what = f"QEMU exited with status {status}" if status else "its guest shut down or crashed"
        return f"{what} ({said})" if said else what

    async def stop(self) -> None:
        if self._child:
            await self._child.kill()
        await self._background.close()
        with suppress(Exception):  # It reports how the connection ended, which is by our own hand.
            await self._qmp.disconnect()
        if self._first_connection:
            self._first_connection.close()
        self._socket_path.unlink(missing_ok=True)


class QemuEngine(Engine):
    def __init__(self, accelerator: Accelerator, version: str, directory: Path) -> None:
        self._accelerator = accelerator
        self._directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        for left_by_a_crash in directory.iterdir():
            left_by_a_crash.unlink()
        self._sockets = os.open(directory, os.O_PATH)
        self.identity = EngineIdentity(name="qemu", version=version, accelerator=accelerator, machine=MACHINE_VERSION)

    @classmethod
    async def open(cls, accelerator: Accelerator, directory: Path) -> Self:
        return cls(accelerator, await installed_version(), directory)

    async def launch(self, spec: VmSpec) -> Vm:
        vm = QemuVm(spec, self._sockets, self._directory)
        try:
            await vm.start(self._accelerator)
        except BaseException:
            await vm.stop()
            raise
        return vm

    def obstacle(self, captured_on: HostClass, here: HostClass) -> str | None:
        # QEMU's state does not depend on the host's kernel. `microvm` is an unversioned machine, so it may change in
        # any release but a bug-fix one. An emulated guest's clock runs on the host's TSC, which ties it to the CPU too.
        def needs(host: HostClass) -> dict[str, object]:
            return {
                "architecture": host.architecture,
                "engine": f"{host.engine.name} {'.'.join(host.engine.version.split('.')[:2])}",
                "accelerator": host.engine.accelerator,
                "machine version": host.engine.machine,
                "CPU": host.cpu_model,
            }

        then, now = needs(captured_on), needs(here)
        differences = [
            f"its {key} was {then[key]} and this host's is {now[key]}" for key in then if then[key] != now[key]
        ]
        return "; ".join(differences) or None


async def installed_version() -> str:
    banner = await run(PROGRAM, "--version")
    found = re.search(r"version (\d+\.\d+\.\d+)", banner)
    if not found:
        raise RametError(f"{PROGRAM} --version printed no version: {banner}")
    return found[1]
