"""The one way to find and run other programs."""

import asyncio
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ramet.errors import DiskFull, RametError, SetupError

# The programs that Ramet cannot do without, and the Debian and Ubuntu package that has each.
PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "setpriv": "util-linux",
    "mkfs.ext4": "e2fsprogs",
    "apt-get": "apt",
    "dpkg-deb": "dpkg",
    "tar": "tar",
}
# Debian leaves these off an ordinary user's PATH.
SYSTEM_DIRECTORIES = ("/usr/sbin", "/sbin")
KEPT_OUTPUT_BYTES = 16 * 1024

Argument = str | Path


def search_path() -> str:
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *SYSTEM_DIRECTORIES])


def find(program: str, package: str | None = None) -> str:
    path = shutil.which(program, path=search_path())
    if path is None:
        raise SetupError(
            f"{program} is not installed; run `sudo apt install {package or PACKAGES.get(program, program)}`"
        )
    return path


class Child:
    """A running program that dies with this process. Start it from the event loop: it is tied to that thread's life."""

    def __init__(
        self,
        command: Sequence[Argument],
        *,
        pass_fds: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
        stdout: int | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._output = bytearray()
        self.name = str(command[0])
        self.exited: asyncio.Future[int] = self._loop.create_future()
        arguments = [find("setpriv"), "--pdeathsig", "KILL", find(self.name), *command[1:]]
        self._pipe, writer = os.pipe()
        try:
            # A session of its own keeps the terminal's Ctrl-C away, so that we can still pause a VM on the way out.
            self._process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=writer if stdout is None else stdout,
                stderr=writer,
                pass_fds=pass_fds,
                env={"PATH": search_path(), "LC_ALL": "C", **(env or {})},
                start_new_session=True,
            )
        except BaseException:
            os.close(self._pipe)
            raise
        finally:
            os.close(writer)
        self.pid = self._process.pid
        self._pidfd = os.pidfd_open(self.pid)
        os.set_blocking(self._pipe, False)
        self._loop.add_reader(self._pipe, self._read)
        self._loop.add_reader(self._pidfd, self._reap)

    @property
    def output(self) -> str:
        """The end of what the program has printed."""
        return self._output.decode(errors="replace")

    def _read(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._pipe, 1 << 16)
            self._output += data
            del self._output[:-KEPT_OUTPUT_BYTES]
            if not data:
                self._loop.remove_reader(self._pipe)

    def _reap(self) -> None:
        self._read()
        for descriptor in (self._pipe, self._pidfd):
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
        self.exited.set_result(self._process.wait())

    async def wait(self) -> int:
        return await asyncio.shield(self.exited)

    async def ending(self) -> str:
        """Wait for the program, and say how it ended and what it last printed."""
        status = await self.wait()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        last_words = " / ".join(self.output.strip().splitlines()[-4:])[-2000:]
        return f"{how}: {last_words}" if last_words else how

    async def kill(self) -> None:
        if not self.exited.done():
            os.killpg(self.pid, signal.SIGKILL)
        await self.wait()


async def run(*command: Argument, env: Mapping[str, str] | None = None, stdout: int | None = None) -> str:
    """Run a program to its end and return the end of its output, which the error carries if it fails."""
    child = Child(command, env=env, stdout=stdout)
    try:
        status = await child.wait()
    finally:
        await child.kill()
    if status != 0:
        kind = DiskFull if "No space left on device" in child.output else RametError
        raise kind(f"{child.name} failed with status {status}: {child.output.strip()[-2000:]}")
    return child.output
