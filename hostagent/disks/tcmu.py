"""Block devices that a daemon serves: a TCMU backstore as the one LUN of a loopback SCSI target. Every call blocks.

The kernel holds all their state, and their names in configfs say who owns them.
"""

import errno
import os
import time
from contextlib import suppress
from pathlib import Path

from ramet.errors import RametError, SetupError

CONFIGFS = Path("/sys/kernel/config/target")
MAX_CONFIG_BYTES = 255
_LOOPBACK = CONFIGFS / "loopback"
_SCSI_DEVICES = Path("/sys/class/scsi_device")

# The defaults would give each device a ring of 8 MiB, up to 1 GiB for data in flight, and requests of only 64 KiB.
_OPTIONS = "cmd_ring_size_mb=1,max_data_area_mb=4,hw_max_sectors=2048"
# I/O waits out an absence of the daemon or of its layers. This is about the most seconds that the kernel can count.
_SCSI_TIMEOUT_S = 2_000_000
_APPEAR_TIMEOUT_S = 60


def _write(path: Path, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def require_kernel_support() -> None:
    try:
        # The kernel makes this directory on request, if it has the module.
        _LOOPBACK.mkdir(exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"overlaybd disks need root and the kernel's SCSI target, and {_LOOPBACK} cannot be made: "
            f"{error.strerror}. Run `sudo modprobe -a target_core_user tcm_loop`, and run Ramet as root."
        ) from None


class Bus:
    """The devices of one owner, which is named by 16 hex digits, as each device is."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.adapter = CONFIGFS / "core" / f"user_{int(owner[:7], 16)}"

    def names(self) -> set[str]:
        """Every device of which any part exists."""
        parts = [*self.adapter.glob(f"ramet_{self.owner}*"), *_LOOPBACK.glob(f"naa.{self.owner}*")]
        return {part.name.partition(self.owner)[2] for part in parts}

    def remove_if_empty(self) -> None:
        if not self.names():
            with suppress(OSError):  # It was never made, or another owner has the same number.
                self.adapter.rmdir()


class Device:
    def __init__(self, bus: Bus, name: str) -> None:
        self._backstore = bus.adapter / f"ramet_{bus.owner}{name}"
        self._target = _LOOPBACK / f"naa.{bus.owner}{name}"
        self._portal = self._target / "tpgt_1"
        self._link = self._portal / "lun/lun_0/disk"

    def prepare(self, config: str) -> None:
        """Do all that the daemon has no part in. `config` is what it will be told."""
        self._backstore.mkdir(parents=True)
        _write(self._backstore / "control", f"{_OPTIONS},dev_config={config}")
        _write(self._backstore / "attrib/cmd_time_out", 0)
        self._target.mkdir()
        self._portal.mkdir()
        _write(self._portal / "nexus", self._target.name)
        self._link.parent.mkdir()

    def enable(self) -> None:
        """Returns once the daemon has opened its files."""
        _write(self._backstore / "enable", 1)

    @property
    def _address(self) -> str:
        return (self._portal / "address").read_text().strip()

    @property
    def host_number(self) -> int:
        """No other SCSI device on this host has it until this one is removed, and it is always small."""
        return int(self._address.partition(":")[0])

    @property
    def is_prepared(self) -> bool:
        return self._link.parent.exists()

    @property
    def is_attached(self) -> bool:
        return self._link.is_symlink()

    def attach(self) -> None:
        self._link.symlink_to(self._backstore)

    def open(self) -> tuple[Path, int]:
        """The node of an attached device, and a descriptor of it."""
        scsi = _SCSI_DEVICES / f"{self._address}:0" / "device"
        began = time.monotonic()
        # The disk driver probes in the background, and lists the disk a little before it can be opened.
        while (waited_s := time.monotonic() - began) < _APPEAR_TIMEOUT_S:
            try:
                for name in os.listdir(scsi / "block"):  # noqa: PTH208
                    _write(scsi / "timeout", _SCSI_TIMEOUT_S)
                    return Path("/dev", name), os.open(f"/dev/{name}", os.O_RDONLY)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENXIO):
                    raise
            time.sleep(max(0.0002, waited_s / 20))
        raise RametError(
            f"The kernel made no disk of {self._target} in {_APPEAR_TIMEOUT_S} s. "
            "See `dmesg`, and check that the module sd_mod is loaded."
        )

    def remove(self) -> None:
        """Whatever parts of it exist. This waits for I/O that the daemon has yet to answer."""
        self._link.unlink(missing_ok=True)
        for directory in (self._link.parent, self._portal, self._target, self._backstore):
            with suppress(FileNotFoundError):
                directory.rmdir()


def wait_until_idle(node: Path, timeout_s: float) -> bool:
    """Whether the daemon answered every request of a block device in time."""
    counts, began = Path("/sys/block", node.name, "inflight"), time.monotonic()
    while any(map(int, counts.read_text().split())):
        if (waited_s := time.monotonic() - began) > timeout_s:
            return False
        time.sleep(max(0.0002, waited_s / 20))
    return True
