"""The memory that this host's VMs may take: the machine's, or less under the limit of a container or a systemd unit."""

from pathlib import Path
from typing import Self

from hostagent import host
from hostagent.engines.firecracker import cgroups
from ramet.config import Settings
from ramet.files import MIB

# What the kernel takes back before it kills. Not `file`, which includes tmpfs.
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


def _own_cgroup() -> str:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), "")


def _limit(cgroup: Path) -> int | None:
    try:
        written = (cgroup / "memory.max").read_text().strip()
    except OSError:  # As at the machine's own root, with cgroup v1, or where the controller is off.
        return None
    return None if written == "max" else int(written)


def _held(cgroup: Path) -> int:
    stats = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return int((cgroup / "memory.current").read_text()) - sum(int(stats.get(name, 0)) for name in _RECLAIMABLE)


class Allowance:
    def __init__(self, root: Path, cgroup: str) -> None:
        """Limits are read once. That of each ancestor binds too, and is shared with whatever else is under it."""
        levels = (root / level for level in (Path(cgroup), *Path(cgroup).parents))
        self._limits = {level: limit for level in levels if (limit := _limit(level)) is not None}
        self.total_mb = min([host.memory_mb("MemTotal"), *(limit // MIB for limit in self._limits.values())])

    @classmethod
    def of_vms(cls, settings: Settings) -> Self:
        """QEMU stays in the agent's cgroup, and the jailer moves Firecracker out of it."""
        return cls(cgroups.ROOT, cgroups.PARENT if settings.engine == "firecracker" else _own_cgroup())

    def available_mb(self) -> int:
        left = ((limit - _held(level)) // MIB for level, limit in self._limits.items())
        return min([host.memory_mb("MemAvailable"), *left])
