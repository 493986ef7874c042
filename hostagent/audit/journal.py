"""Where a host keeps what it has noted, until a control plane has copied it. docs/audit.md has the format.

Entries are written as they come and never synced: they survive the agent's death, and not a power cut.
"""

import json
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import structlog

from hostagent.audit.trail import Entry
from ramet.errors import CorruptData

log = structlog.get_logger()

HEADER = b'{"ramet_journal":1}\n'
SEGMENT_BYTES = 4 << 20
PAGE_BYTES = 256 << 10


def _line(sandbox_id: str, entry: Entry) -> bytes:
    fields = dict(zip(("at", "kind", "duration_ms", "detail"), entry, strict=True))
    return json.dumps(fields | {"sandbox_id": sandbox_id}, separators=(",", ":")).encode() + b"\n"


def _is_whole(line: bytes) -> bool:
    """A power cut or a full disk leaves a line cut short, or filled with zeros."""
    return line.startswith(b'{"at":') and line.endswith(b'"}\n') and b"\0" not in line


class Journal:
    """A position is a segment's name plus an offset in it. Names are times, so a new home's are past an old one's."""

    def __init__(self, directory: Path, most_bytes: int) -> None:
        self._directory, self._most_bytes = directory, most_bytes
        self._sizes = {int(path.name): path.stat().st_size for path in sorted(directory.glob("[0-9]" * 20))}
        self._size = sum(self._sizes.values())
        self._current: int | None = None
        """The segment that takes the next entry. After any failure that is a new one."""
        self._lost = Counter[str]()
        self.end = max((start + size for start, size in self._sizes.items()), default=0)

    def _path(self, start: int) -> Path:
        return self._directory / f"{start:020}"

    def add(self, sandbox_id: str, entry: Entry) -> None:
        """It never fails. What finds no room is counted, and the count is noted once there is some."""
        if not (self._note_losses() and self._append(_line(sandbox_id, entry))):
            if not self._lost:
                log.warning("the audit trail loses events: the disk or RAMET_AUDIT_SPOOL_MB is full")
            self._lost[sandbox_id] += 1

    def _note_losses(self) -> bool:
        while self._lost:
            sandbox_id, count = next(iter(self._lost.items()))
            if not self._append(_line(sandbox_id, (time.time_ns() // 1000, "events_lost", None, {"count": count}))):
                return False
            del self._lost[sandbox_id]
        return True

    def _append(self, line: bytes) -> bool:
        if self._size >= self._most_bytes:
            return False
        start, self._current, flags = self._current, None, os.O_WRONLY | os.O_APPEND
        try:
            if start is None:
                self._directory.mkdir(mode=0o700, exist_ok=True)
                start, line, flags = max(time.time_ns(), self.end), HEADER + line, flags | os.O_CREAT
            descriptor = os.open(self._path(start), flags, 0o600)
        except OSError:
            return False
        try:
            written = os.write(descriptor, line)
        except OSError:
            if start not in self._sizes:
                self._path(start).unlink(missing_ok=True)
            return False
        finally:
            os.close(descriptor)
        size = self._sizes[start] = self._sizes.get(start, 0) + written
        self._size, self.end = self._size + written, start + size
        if written == len(line) and size < min(SEGMENT_BYTES, self._most_bytes // 4):
            self._current = start
        return written == len(line)

    def _remove(self, start: int) -> None:
        self._size -= self._sizes.pop(start)
        self._path(start).unlink(missing_ok=True)

    def read(self, after: int) -> bytes:
        """A `JournalPage` in JSON. Segments that end by `after` are deleted."""
        after = 0 if after > self.end else after  # That position was another home's, with a clock that was ahead.
        for start, size in list(self._sizes.items()):
            if start + size > after:
                lines, after = self._lines(start, max(after - start, 0))
                break
            if start + size < self.end:  # The last one stays, for the next agent to know the end.
                self._remove(start)
        else:
            lines = []
        self._note_losses()
        page = (b",".join(line for line in lines if _is_whole(line)), after, json.dumps(after < self.end).encode())
        return b'{"happenings":[%s],"position":%d,"has_more":%s}' % page

    def _lines(self, start: int, offset: int) -> tuple[list[bytes], int]:
        with suppress(FileNotFoundError), self._path(start).open("rb") as segment:
            if (header := segment.readline(100)) != HEADER and header.startswith(HEADER[:17]) and header[-1:] == b"\n":
                raise CorruptData(f"{segment.name} was written by a newer Ramet. Upgrade this one, or delete it.")
            segment.seek(offset)
            if lines := segment.readlines(PAGE_BYTES):
                return lines, start + segment.tell()
        return [], start + self._sizes[start]
