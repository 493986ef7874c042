"""A VM's process, which can outlive the agent that started it.

Its output goes to a FIFO in its directory. The process holds that open for reading too, so that while no agent listens
the output waits in the pipe, and is dropped past its size. The FIFO is also how a later agent finds the process.
"""

import asyncio
import os
import re
import signal
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from hostagent.programs import Argument, find, search_path
from ramet.blame import End
from ramet.errors import SandboxGone

KEPT_CONSOLE_BYTES = 64 * 1024
_FIFO, _LOG = "console", "console.log"
# A guest that floods its console gets this much of the agent's attention.
_READ_INTERVAL_S = 0.05


class VmProcess:
    def __init__(self, directory: Path, pid: int, child: subprocess.Popen[bytes] | None) -> None:
        self.pid, self._child, self._log = pid, child, directory / _LOG
        self._loop = asyncio.get_running_loop()
        self._pidfd = os.pidfd_open(pid)
        self._pipe = os.open(directory / _FIFO, os.O_RDWR | os.O_NONBLOCK)
        self._console = bytearray(self._log.read_bytes()[-KEPT_CONSOLE_BYTES:] if self._log.exists() else b"")
        self._logged_bytes = len(self._console)
        self.exited: asyncio.Future[int | None] = self._loop.create_future()
        """The exit status, which only the agent that started the process learns."""
        self._listen()
        self._loop.add_reader(self._pidfd, self._reap)

    @classmethod
    def start(
        cls, directory: Path, command: Sequence[Argument], *, outlives_agent: bool, pass_fds: Sequence[int] = ()
    ) -> Self:
        """Call it from the event loop: a process that dies with the agent is tied to that thread's life."""
        os.mkfifo(directory / _FIFO, 0o600)
        output = os.open(directory / _FIFO, os.O_RDWR | os.O_NONBLOCK)
        tie = [] if outlives_agent else [find("setpriv"), "--pdeathsig", "KILL"]
        try:
            # A session of its own keeps the terminal's Ctrl-C away, so that we can still pause a VM on the way out.
            child = subprocess.Popen(
                [*tie, *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
                env={"PATH": search_path(), "LC_ALL": "C"},
                start_new_session=True,
            )
            try:
                process = cls(directory, child.pid, child)
            except BaseException:
                child.kill()
                child.wait()
                raise
        finally:
            os.close(output)
        with suppress(OSError):
            # If the host runs out of memory, one VM should go, and not the agent with all of them.
            Path(f"/proc/{child.pid}/oom_score_adj").write_text("500")
        return process

    @classmethod
    def survivors(cls, directories: Sequence[Path]) -> dict[Path, Self]:
        """The processes that earlier agents started in these directories, and that still run."""
        by_inode, found = {}, {}
        for directory in directories:
            with suppress(FileNotFoundError, NotADirectoryError):
                by_inode[_inode(directory / _FIFO)] = directory
        for pid in sorted(int(path.name) for path in Path("/proc").glob("[0-9]*")) if by_inode else ():
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                if owner := by_inode.pop(_inode(Path(f"/proc/{pid}/fd/1")), None):
                    found[owner] = cls(owner, pid, None)
        return found

    @property
    def console(self) -> bytes:
        """The end of what the guest and its engine have printed."""
        if not self.exited.done():
            self._drain()
        return bytes(self._console)

    @property
    def is_stopped(self) -> bool:
        """By a signal, as it is while its lease has run out. It then answers nothing."""
        return is_stopped(self.pid) and not self.exited.done()

    @asynccontextmanager
    async def timeout(self, seconds: int) -> AsyncIterator[None]:
        """Like asyncio's, but time for which the process is stopped does not count."""
        timer: asyncio.TimerHandle

        def tick(left_s: int) -> None:
            nonlocal timer
            if left_s := left_s if self.is_stopped else left_s - 1:
                timer = self._loop.call_later(1, tick, left_s)
            else:
                limit.reschedule(self._loop.time())

        async with asyncio.timeout(None) as limit:
            timer = self._loop.call_later(1, tick, seconds)
            try:
                yield
            finally:
                timer.cancel()

    def _listen(self) -> None:
        if not self.exited.done():
            self._loop.add_reader(self._pipe, self._read)

    def _read(self) -> None:
        self._drain()
        self._loop.remove_reader(self._pipe)
        self._loop.call_later(_READ_INTERVAL_S, self._listen)

    def _drain(self) -> None:
        with suppress(OSError):  # Nothing to read, or no room for the copy that a later agent would want.
            data = os.read(self._pipe, KEPT_CONSOLE_BYTES)
            self._console += data
            del self._console[:-KEPT_CONSOLE_BYTES]
            self._logged_bytes += len(data)
            if self._logged_bytes > 2 * KEPT_CONSOLE_BYTES:
                self._logged_bytes = self._log.write_bytes(self._console)
            else:
                with self._log.open("ab") as log:
                    log.write(data)

    def _reap(self) -> None:
        self._drain()
        for descriptor in (self._pipe, self._pidfd):
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
        self.exited.set_result(self._child.wait() if self._child else None)

    async def ending(self, engine: str) -> str:
        """Wait for the process to end, and say in a clause why it did."""
        status = await asyncio.shield(self.exited)
        if status is not None and status < 0:
            hint = ", as the host's kernel does when it runs out of memory" if status == -signal.SIGKILL else ""
            return f"its VM was killed by signal {-status}{hint}"
        what = f"{engine} exited with status {status}" if status else "its guest shut down or crashed"
        said = last_words(self.console)
        return ("its VM ended" if status is None else what) + (f" ({said})" if said else "")

    async def gone(self, engine: str) -> SandboxGone:
        """A guest may be shut down by its workload or crash through its kernel's fault, and both look the same."""
        reason, status = await self.ending(engine), self.exited.result()
        return SandboxGone(reason, End.VM_LOST if status else End.UNKNOWN if status is None else End.GUEST_STOPPED)

    def send(self, number: signal.Signals) -> None:
        if not self.exited.done():
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, number)

    async def kill(self) -> None:
        """Repeatable."""
        self.send(signal.SIGKILL)
        await asyncio.shield(self.exited)


def is_stopped(pid: int) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
    return False


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def ended_unseen(directory: Path) -> SandboxGone:
    """For a process that ended while there was no agent."""
    said = last_words((directory / _LOG).read_bytes()) if (directory / _LOG).exists() else ""
    return SandboxGone("its VM ended while the host agent was down" + (f" ({said})" if said else ""))


def last_words(console: bytes) -> str:
    lines = console.decode(errors="replace").splitlines()
    lines = [line for line in lines if line.strip() and "waiting for conn" not in line]
    telling = [line for line in lines if "guestd:" in line or "Kernel panic" in line] or lines[-3:]
    return re.sub(r"[^ -~]", "?", " / ".join(telling))[-600:]
