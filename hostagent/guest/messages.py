"""What guestd's operations take and give."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

from hostagent.guest.frames import MAX_PAYLOAD, Fields, ProtocolError, text, texts, u32, u64


class Channel(IntEnum):
    STDOUT = 1
    STDERR = 2
    TERMINAL = 3


class TerminalSize(NamedTuple):
    columns: int
    rows: int

    def encode(self) -> bytes:
        return u32(self.columns) + u32(self.rows)


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    user: str
    envs: Mapping[str, str]
    cwd: str = ""
    """Relative to the user's home."""
    stdin: bool = False
    timeout_ms: int = 0
    tag: str = ""
    note: str = ""
    """Kept by the guest and given back in listings, so that it outlives this agent and follows a fork."""
    terminal: TerminalSize | None = None
    max_backlog_bytes: int = 128 * 1024
    """How much of the output that nobody hears is kept."""

    def encode(self) -> bytes:
        return b"".join(
            (
                *map(text, (self.user, self.cwd, self.tag, self.note)),
                u32(self.stdin | (self.terminal is not None) << 1),
                (self.terminal or TerminalSize(0, 0)).encode(),
                u32(self.max_backlog_bytes),
                u64(self.timeout_ms),
                texts(self.arguments),
                texts([f"{name}={value}" for name, value in self.envs.items()]),
            )
        )


@dataclass(frozen=True)
class Selector:
    pid: int = 0
    tag: str = ""

    def encode(self) -> bytes:
        return u32(self.pid) + text(self.tag)


@dataclass(frozen=True)
class Process:
    pid: int
    tag: str
    note: str


@dataclass(frozen=True)
class Exit:
    code: int | None
    signal: int | None
    timed_out: bool
    out_of_memory: bool = False
    """It died of a SIGKILL, or says that its child did, and the guest's kernel killed for memory while it ran."""

    @classmethod
    def decode(cls, fields: Fields) -> Self:
        status, timed_out, out_of_memory = fields.u32() & 0xFFFF, bool(fields.u32()), bool(fields.u32())
        if os.WIFEXITED(status):
            return cls(os.WEXITSTATUS(status), None, False, out_of_memory)
        return cls(None, os.WTERMSIG(status), timed_out, out_of_memory)


@dataclass(frozen=True)
class Entry:
    path: str
    mode: int
    followed_mode: int
    """The mode of what a link leads to, or 0 if it leads nowhere."""
    size: int
    modified_s: int
    modified_ns: int
    owner: str
    group: str
    target: str
    metadata: Mapping[str, str]

    @classmethod
    def decode(cls, f: Fields) -> Self:
        fixed = (f.text(), f.u32(), f.u32(), f.u64(), f.u64(), f.u32(), f.text(), f.text(), f.text())
        return cls(*fixed, {f.text(): f.text() for _ in range(f.u32())})


@dataclass(frozen=True)
class Metrics:
    """Ticks of all processors since boot, and bytes. They are the guest's word, and may be anything."""

    cpu_busy: int
    cpu_total: int
    memory_total: int
    memory_used: int
    memory_cache: int
    disk_total: int
    disk_used: int


@dataclass(frozen=True)
class Watch:
    user: str
    path: str
    recursive: bool
    with_entries: bool
    even_if_remote: bool
    max_watchers: int
    max_directories: int
    max_queued_bytes: int

    def encode(self) -> bytes:
        flags = self.recursive | self.with_entries << 1 | self.even_if_remote << 2
        numbers = (flags, self.max_watchers, self.max_directories, self.max_queued_bytes)
        return b"".join((*map(u32, numbers), text(self.user), text(self.path)))


class ChangeKind(IntEnum):
    CREATE = 1
    WRITE = 2
    REMOVE = 3
    RENAME = 4
    CHMOD = 5


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    name: str
    """Relative to the watched directory."""
    entry: Entry | None

    @classmethod
    def decode(cls, f: Fields) -> Self:
        try:
            return cls(ChangeKind(f.u32()), f.text(), Entry.decode(f) if f else None)
        except ValueError:
            raise ProtocolError("The guest reported a change of an unknown kind.") from None


class ChangeDecoder:
    """Turns a watch's data, which is cut anywhere, into changes."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Change]:
        buffer, changes = self._buffer, []
        buffer += data
        while len(buffer) >= 4:
            end = 4 + int.from_bytes(buffer[:4], "little")
            if end > MAX_PAYLOAD:
                raise ProtocolError("The guest reported a change that is too long.")
            if len(buffer) < end:
                break
            changes.append(Change.decode(Fields(bytes(buffer[4:end]))))
            del buffer[:end]
        return changes
