"""A cgroup for each VM. Its name holds the VM's uid, so making it claims that uid among all Ramets on the host."""

import asyncio
import errno
from contextlib import suppress
from pathlib import Path

from ramet.errors import SetupError
from ramet.files import MIB
from ramet.wire import Resources

ROOT = Path("/sys/fs/cgroup")
PARENT = "ramet"
CONTROLLERS = ("cpu", "memory", "pids")
MAX_THREADS = 64
_PERIOD_US = 100_000
# For Firecracker itself, KVM's page tables, and the page cache of the disk and of a capture.
_MIN_HEADROOM_MB = 256
_KTHREADS = Path("/proc/2/task/2/children")


def set_up() -> None:
    listing = ROOT / "cgroup.controllers"
    missing = set(CONTROLLERS) - set(listing.read_text().split() if listing.exists() else ())
    if missing:
        raise SetupError(f"Firecracker needs cgroup v2 at {ROOT}, which lacks: {', '.join(sorted(missing))}.")
    (ROOT / PARENT).mkdir(exist_ok=True)
    for level in (ROOT, ROOT / PARENT):
        (level / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in CONTROLLERS))


class Cgroup:
    def __init__(self, name: str) -> None:
        self._path = ROOT / PARENT / name

    def claim(self) -> bool:
        try:
            self._path.mkdir()
        except FileExistsError:
            return False
        return True

    def limit(self, resources: Resources) -> None:
        memory_mb = resources.memory_mb + max(_MIN_HEADROOM_MB, resources.memory_mb // 8)
        (self._path / "memory.max").write_text(str(memory_mb * MIB))
        # One more CPU, for the thread that runs the devices.
        (self._path / "cpu.max").write_text(f"{(resources.cpu_count + 1) * _PERIOD_US} {_PERIOD_US}")

    def take_timer_thread(self, pid: int) -> None:
        """KVM emulates x86's PIT in a kernel thread, whose time a guest could otherwise spend for free."""
        for thread in reversed(_KTHREADS.read_text().split() if _KTHREADS.exists() else []):
            with suppress(FileNotFoundError, ProcessLookupError):
                if Path(f"/proc/{thread}/comm").read_text().strip() == f"kvm-pit/{pid}"[:15]:
                    (self._path / "cgroup.procs").write_text(thread)
                    return

    def ran_out_of_memory(self) -> bool:
        with suppress(FileNotFoundError):
            return "oom_kill 0" not in (self._path / "memory.events").read_text().splitlines()
        return False

    async def remove(self) -> None:
        """Repeatable. KVM's threads may leave a moment after their VM."""
        for _ in range(200):
            try:
                self._path.rmdir()
            except OSError as error:
                if error.errno == errno.EBUSY:
                    await asyncio.sleep(0.01)
                    continue
            return
