"""The disks that steps have left, so that a step runs once.

A key names the very layer that its step ran on. So when a step is run again, whatever was built on its earlier result
can no longer be found, and ages out. Each entry is a snapshot, and a record whose file's time is that of its last use.
"""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from hostagent.builds.turns import Locks
from hostagent.snapshots.manifest import Manifest, Record
from hostagent.snapshots.repository import Snapshots
from ramet.config import Settings
from ramet.files import MIB, replacing

PREFIX = "step-"
# To be raised when a step comes to do something else than it did.
RULES_VERSION = 1


@dataclass(frozen=True)
class Stage:
    """Where a build stands after some of its steps."""

    manifest: Manifest
    free_mb: int | None = None
    has_processes: bool = False
    """A step left some running, which later steps may count on and which the disk does not hold."""


class _Entry(Record):
    ramet_step: Literal[1] = 1
    snapshot_id: str
    size: int
    free_mb: int | None
    has_processes: bool


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps([RULES_VERSION, *facts]).encode()).hexdigest()


class StepCache:
    def __init__(self, directory: Path, snapshots: Snapshots, settings: Settings) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._snapshots, self._settings = directory, snapshots, settings
        self.locks = Locks()
        self._entries: dict[str, _Entry] = {}  # Least recently used first.
        for path in sorted(directory.iterdir(), key=lambda path: path.stat().st_mtime_ns):
            with suppress(ValidationError):
                entry = _Entry.model_validate_json(path.read_bytes())
                if entry.snapshot_id in snapshots and not path.suffix:
                    self._entries[path.name] = entry
                    continue
            path.unlink()
        recorded = {entry.snapshot_id for entry in self._entries.values()}
        self._unwanted = [left.id for left in snapshots.starting_with(PREFIX) if left.id not in recorded]

    def get(self, key: str) -> Stage | None:
        entry = self._entries.get(key)
        return Stage(self._snapshots.get(entry.snapshot_id), entry.free_mb, entry.has_processes) if entry else None

    async def put(self, key: str, stage: Stage, size: int) -> None:
        """Takes charge of the stage's snapshot, unless it raises. `size` is what its step added."""
        name = stage.manifest.id
        await self._snapshots.persist(name)
        entry = _Entry(snapshot_id=name, size=size, free_mb=stage.free_mb, has_processes=stage.has_processes)
        with replacing(self._directory / key, durable=False) as file:
            file.write(entry.model_dump_json().encode())
        if replaced := self._entries.pop(key, None):
            self._unwanted.append(replaced.snapshot_id)
        self._entries[key] = entry
        self._snapshots.upload_later(name)

    def note_use(self, keys: Sequence[str]) -> None:
        """Of one build's steps. The last goes first: it holds the layers of the others, and is lost without them."""
        for key in reversed(keys):
            if key in self._entries:
                self._entries[key] = self._entries.pop(key)
                with suppress(OSError):
                    os.utime(self._directory / key, ns=(time.time_ns(),) * 2)

    async def trim(self) -> None:
        excess = sum(entry.size for entry in self._entries.values()) - self._settings.build_cache_mb * MIB
        while excess > 0 or len(self._entries) > self._settings.build_cache_steps:
            key = next(iter(self._entries))
            entry = self._entries.pop(key)
            excess -= entry.size
            self._unwanted.append(entry.snapshot_id)
            (self._directory / key).unlink(missing_ok=True)
        while self._unwanted:
            await self._snapshots.delete(self._unwanted.pop())
