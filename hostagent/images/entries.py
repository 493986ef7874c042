"""The members of an archive, as they are to appear in a guest."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self


class Kind(IntEnum):
    """The numbers are those of images/unpacker."""

    FILE = 1
    DIRECTORY = 2
    SYMLINK = 3
    HARD_LINK = 4
    FIFO = 5
    CHARACTER = 6
    BLOCK = 7
    WHITEOUT = 8
    """Removes what lower layers have at this path."""
    OPAQUE = 9
    """Removes what lower layers have in this directory."""


@dataclass(frozen=True)
class Entry:
    path: str
    """From the root. Bytes that are not UTF-8 are escaped as surrogates."""
    kind: Kind
    mode: int = 0o644
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    target: str = ""
    """A symlink's text, or the path of a hard link's file."""
    size: int = 0
    data: Iterable[bytes | int] = ()
    """Bytes, and the sizes of holes. From an archive they can be read only until the next entry is taken."""
    xattrs: Mapping[bytes, bytes] = field(default_factory=dict)
    device: tuple[int, int] = (0, 0)
    keep_existing: bool = False
    """A directory that is there already keeps its owner and mode."""

    @classmethod
    def file(cls, path: str, content: bytes, mode: int = 0o644, uid: int = 0, gid: int = 0) -> Self:
        return cls(path, Kind.FILE, mode, uid, gid, time.time_ns(), size=len(content), data=(content,))

    @classmethod
    def directory(cls, path: str, mode: int = 0o755, uid: int = 0, gid: int = 0) -> Self:
        return cls(path, Kind.DIRECTORY, mode, uid, gid, time.time_ns())
