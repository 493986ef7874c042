"""The disks that images have been unpacked to: one snapshot for each run of layers that an image starts with."""

import asyncio
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from hostagent.images.resolved import ResolvedImage
from hostagent.snapshots.manifest import Manifest, Record
from hostagent.storage import Storage
from ramet.tasks import Background, Lease

PREFIX = "image-"
# Goes up whenever the same layers would be unpacked to other files.
FORMAT = 1


class Bulk(Record):
    """Of layers with no compression, counting what later ones remove."""

    size: int = 0
    files: int = 0

    def __add__(self, other: "Bulk") -> "Bulk":
        return Bulk(size=self.size + other.size, files=self.files + other.files)


class Note(Record):
    """What the cache knows of a snapshot. The time of its file is that of the last use."""

    ramet_image: Literal[1] = 1
    bulk: Bulk
    layer_sizes: dict[str, int]
    """Bottom first."""


def names_of(image: ResolvedImage, disk_format: str) -> list[str]:
    """The empty disk, and then the disk after each layer. The team is in all but the first, so none sees another's."""
    chain = hashlib.sha256(repr((FORMAT, disk_format, image.is_overlaybd)).encode())
    names = [chain.hexdigest()]
    for layer in image.layers:
        chain.update(repr((image.team_id, layer.content)).encode())
        names.append(chain.hexdigest())
    return [PREFIX + name[:40] for name in names]


class ImageCache:
    def __init__(self, directory: Path, storage: Storage, limit: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._storage, self._limit = directory, storage, limit
        self._notes: dict[str, Note] = {}  # Least recently used first.
        self._uses, self._size = Counter[str](), 0
        self._holds = Counter[str]()
        self._claims: dict[str, asyncio.Event] = {}
        self._provisional: set[str] = set()
        self._background = Background()
        for path in sorted(directory.iterdir(), key=lambda path: path.stat().st_mtime_ns):
            with suppress(ValidationError):
                if path.name in storage.snapshots:
                    self._remember(path.name, Note.model_validate_json(path.read_bytes()))
            if path.name not in self:
                path.unlink()
        for manifest in storage.snapshots.starting_with(PREFIX):
            if manifest.id not in self:
                self._delete(manifest.id)

    def __contains__(self, name: str) -> bool:
        return name in self._notes

    def get(self, name: str) -> tuple[Manifest, Note]:
        return self._storage.snapshots.get(name), self._notes[name]

    def _remember(self, name: str, note: Note) -> None:
        self._notes[name] = note
        self._size += sum(size for layer, size in note.layer_sizes.items() if not self._uses[layer])
        self._uses.update(note.layer_sizes.keys())

    def hold(self, names: Sequence[str]) -> Lease:
        """Whichever of these are here, or come, stay. Afterwards what no pull has kept is dropped."""
        self._holds.update(names)

        def release() -> None:
            self._holds -= Counter(names)
            for name in names:
                if name in self._provisional and name not in self._holds:
                    self._evict(name)
            for name in [name for name in self._notes if name not in self._holds] if self._size > self._limit else ():
                if self._size > self._limit:
                    self._evict(name)

        return Lease(release)

    def claim(self, name: str) -> Lease:
        """The right to make or delete this snapshot."""
        assert name not in self._claims
        self._claims[name] = asyncio.Event()
        return Lease(lambda: self._claims.pop(name).set())

    def claim_among(self, names: Iterable[str]) -> asyncio.Event | None:
        """The first claim on any of these, as an event that its end sets."""
        return next((self._claims[name] for name in names if name in self._claims), None)

    def add(self, manifest: Manifest, bulk: Bulk, below: Note | None) -> None:
        """Its name must be held and claimed. Layers that `below` does not know must be on this host."""
        known, path = below.layer_sizes if below else {}, self._storage.layers.path
        sizes = {each.id: known.get(each.id) or path(each).stat().st_size for each in manifest.disk.layers}
        self._storage.snapshots.add(manifest)
        self._remember(manifest.id, Note(bulk=bulk, layer_sizes=sizes))
        self._provisional.add(manifest.id)

    def keep(self, names: Sequence[str]) -> None:
        """A pull has succeeded. Its top goes before its base, which more images share."""
        for name in reversed(names):
            if name in self._provisional:
                (self._directory / name).write_text(self._notes[name].model_dump_json())
                self._storage.snapshots.upload_later(name)
                self._provisional.remove(name)
            if name in self:
                self._notes[name] = self._notes.pop(name)
                os.utime(self._directory / name)

    def _evict(self, name: str) -> None:
        sizes = self._notes.pop(name).layer_sizes
        self._provisional.discard(name)
        for layer, size in sizes.items():
            self._uses[layer] -= 1
            if not self._uses[layer]:
                del self._uses[layer]
                self._size -= size
        self._delete(name)

    def _delete(self, name: str) -> None:
        claim = self.claim(name)

        async def delete() -> None:
            with claim:
                (self._directory / name).unlink(missing_ok=True)
                await self._storage.snapshots.delete(name)

        self._background.start("dropping an image from the cache", delete())

    async def settled(self) -> None:
        """Wait until the files of all that was dropped are gone."""
        await self._background.wait()
        await self._storage.collected()
