"""Every request that Ramet makes of Firecracker's API. Paths are those inside the jail, and the same in every jail.

The machine described here is part of every snapshot's device state. Any change that a guest could see needs a new
MACHINE_VERSION.
"""

import platform
from dataclasses import dataclass
from typing import Any, NamedTuple

from hostagent.network.base import GUEST_MAC, TAP_NAME
from ramet.files import MIB
from ramet.wire import Resources

MACHINE_VERSION = 1
MAX_CPUS = 32

API_SOCKET, VSOCK = "api.sock", "vsock.sock"
KERNEL, INITRAMFS, DISK = "kernel", "initramfs", "disk"
LOADED_STATE, LOADED_MEMORY = "state", "memory"
SAVED_STATE, SAVED_MEMORY = "saved-state", "saved-memory"

_DRIVE, _INTERFACE = "root", "eth0"
_CONSOLE_BYTES_PER_S = 64 * 1024
_ENTROPY_BYTES_PER_S = MIB


class Request(NamedTuple):
    method: str
    path: str
    body: dict[str, Any] | None = None


@dataclass(frozen=True)
class Limits:
    """For each VM. Zero is no limit."""

    disk_mb_per_s: int = 0
    disk_iops: int = 0
    network_mb_per_s: int = 0

    @property
    def disk(self) -> dict[str, Any]:
        return {
            "rate_limiter": {"bandwidth": _per_second(self.disk_mb_per_s * MIB), "ops": _per_second(self.disk_iops)}
        }

    @property
    def network(self) -> dict[str, Any]:
        limiter = {"bandwidth": _per_second(self.network_mb_per_s * MIB)}
        return {"rx_rate_limiter": limiter, "tx_rate_limiter": limiter}


def _per_second(tokens: int) -> dict[str, int]:
    return {"size": tokens, "refill_time": 1000}


def kernel_arguments() -> str:
    # A panic or a reboot ends the process. Linux hands init a setting that it does not know as a variable.
    arguments = "console=ttyS0 8250.nr_uarts=1 quiet panic=-1 reboot=k swiotlb=noforce ramet_link=vsock"
    # A huge page is 2 MiB to copy at a fork, and no longer shared, for the sake of one byte written.
    arguments += " transparent_hugepage=madvise cryptomgr.notests"
    return arguments + (" i8042.noaux i8042.nomux i8042.dumbkbd" if platform.machine() == "x86_64" else "")


DESCRIBE = Request("GET", "/")
LIMIT_CONSOLE = Request("PUT", "/serial", {"rate_limiter": _per_second(_CONSOLE_BYTES_PER_S)})
PAUSE = Request("PATCH", "/vm", {"state": "Paused"})
RESUME = Request("PATCH", "/vm", {"state": "Resumed"})
REOPEN_DISK = Request("PATCH", f"/drives/{_DRIVE}", {"drive_id": _DRIVE, "path_on_host": DISK})


def boot(resources: Resources, limits: Limits) -> list[Request]:
    """Leaves the VM running."""
    size = {"vcpu_count": resources.cpu_count, "mem_size_mib": resources.memory_mb, "track_dirty_pages": True}
    source = {"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": kernel_arguments()}
    # guestd mounts the root itself. A guest's flush is not passed on: a running VM does not survive a power cut anyway.
    drive = {"drive_id": _DRIVE, "path_on_host": DISK, "is_root_device": False, "is_read_only": False}
    interface = {"iface_id": _INTERFACE, "host_dev_name": TAP_NAME, "guest_mac": GUEST_MAC}
    return [
        Request("PUT", "/machine-config", size),
        Request("PUT", "/boot-source", source),
        Request("PUT", f"/drives/{_DRIVE}", drive | limits.disk),
        Request("PUT", f"/network-interfaces/{_INTERFACE}", interface | limits.network),
        Request("PUT", "/vsock", {"guest_cid": 3, "uds_path": VSOCK}),
        Request("PUT", "/entropy", {"rate_limiter": {"bandwidth": _per_second(_ENTROPY_BYTES_PER_S)}}),
        Request("PUT", "/balloon", {"amount_mib": 0, "deflate_on_oom": True, "free_page_reporting": True}),
        Request("PUT", "/actions", {"action_type": "InstanceStart"}),
    ]


def restore(limits: Limits) -> list[Request]:
    """Leaves the VM paused, with this host's limits in place of those that it was saved with."""
    memory = {"backend_type": "File", "backend_path": LOADED_MEMORY}
    load = {"snapshot_path": LOADED_STATE, "mem_backend": memory, "track_dirty_pages": True, "resume_vm": False}
    return [
        Request("PUT", "/snapshot/load", load),
        Request("PATCH", f"/drives/{_DRIVE}", {"drive_id": _DRIVE} | limits.disk),
        Request("PATCH", f"/network-interfaces/{_INTERFACE}", {"iface_id": _INTERFACE} | limits.network),
    ]


def save(*, full: bool, can_skip_sync: bool) -> Request:
    body = {"snapshot_type": "Full" if full else "Diff", "snapshot_path": SAVED_STATE, "mem_file_path": SAVED_MEMORY}
    return Request("PUT", "/snapshot/create", body | ({"sync_snapshot_files": False} if can_skip_sync else {}))
