"""XFS project quotas, which the kernel enforces whether or not Ramet runs. The calls need root and Linux 5.14."""

import ctypes
import fcntl
import os
import struct
from pathlib import Path

_FS_IOC_FSGETXATTR, _FS_IOC_FSSETXATTR = 0x801C581F, 0x401C5820
_FSXATTR = struct.Struct("<12sI12s")  # The project, between fields that we leave as they are.

_SYS_QUOTACTL_FD = 443  # On x86_64 and aarch64 alike.
_PRJQUOTA = 2
_Q_XSETQLIM, _Q_XGETQSTAT = 0x5804, 0x5805
# struct fs_disk_quota: version, kind of quota, which fields to set, id, hard limit in sectors
_DISK_QUOTA = struct.Struct("<bbHIQ96x")
_FS_PROJ_QUOTA, _FS_DQ_BHARD = 2, 8
_QUOTA_STAT = struct.Struct("<2xH76x")  # The flags of struct fs_quota_stat.
_FS_QUOTA_PDQ_ENFD = 1 << 5

_libc = ctypes.CDLL(None, use_errno=True)


def _quotactl(directory: Path, command: int, project: int, argument: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(argument, len(argument))
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        numbers = (_SYS_QUOTACTL_FD, descriptor, command << 8 | _PRJQUOTA, project)
        if _libc.syscall(*map(ctypes.c_long, numbers), buffer) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(directory))
    finally:
        os.close(descriptor)
    return buffer.raw


def is_enforced(directory: Path) -> bool:
    try:
        (flags,) = _QUOTA_STAT.unpack(_quotactl(directory, _Q_XGETQSTAT, 0, bytes(_QUOTA_STAT.size)))
    except OSError:
        return False
    return bool(flags & _FS_QUOTA_PDQ_ENFD)


def set_limit(directory: Path, project: int, size: int) -> None:
    """Bound a project on the filesystem of `directory`. A size of 0 lifts the bound."""
    _quotactl(directory, _Q_XSETQLIM, project, _DISK_QUOTA.pack(1, _FS_PROJ_QUOTA, _FS_DQ_BHARD, project, size // 512))


def _attributes(descriptor: int) -> tuple[bytes, int, bytes]:
    return _FSXATTR.unpack(fcntl.ioctl(descriptor, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size)))


def project_of(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return _attributes(descriptor)[1]
    finally:
        os.close(descriptor)


def assign(path: Path, project: int) -> None:
    """Count a file, with what it holds already, towards a project."""
    with path.open("rb") as file:
        before, _, after = _attributes(file.fileno())
        fcntl.ioctl(file, _FS_IOC_FSSETXATTR, _FSXATTR.pack(before, project, after))
