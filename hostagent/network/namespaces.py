"""Entering and tuning namespaces. A user namespace belongs to a process, but a network namespace to one thread."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from hostagent.network import requirements

_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000

# os.unshare and os.setns need Python 3.12.
_libc = ctypes.CDLL(None, use_errno=True)


def enter_new_user_namespace() -> None:
    """Become root of a new user namespace. The process must have only one thread."""
    uid, gid = os.geteuid(), os.getegid()
    _check(_libc.unshare(_CLONE_NEWUSER))
    Path("/proc/self/setgroups").write_text("deny")
    # Only uid 0 keeps its capabilities across exec, and nft needs them.
    Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
    Path("/proc/self/gid_map").write_text(f"0 {gid} 1")


def enter_new_network_namespace() -> None:
    _check(_libc.unshare(_CLONE_NEWNET))


def enter_network_namespace(fd: int) -> None:
    _check(_libc.setns(fd, _CLONE_NEWNET))


def open_network_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def path_of(fd: int) -> Path:
    """Where another process finds the namespace that this one holds open."""
    return Path(f"/proc/{os.getpid()}/fd/{fd}")


def tune(settings: Mapping[str, int]) -> None:
    """Write sysctls of this thread's network namespace, each named by its path below /proc/sys/net."""
    for name, value in settings.items():
        try:
            Path("/proc/sys/net", name).write_text(str(value))
        except OSError as error:
            if isinstance(error, FileNotFoundError) and name.startswith("ipv6/"):
                continue  # The kernel has no IPv6 to turn off.
            raise requirements.settings_locked(error) from error


def _check(result: int) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
