"""A blob store in a directory of one host."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ramet import pagecache
from ramet.blobs.store import BlobStore, Entry, Tail, missing
from ramet.files import PARTIAL_SUFFIX, fsync, replacing


def read_range(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(max(0, min(length, os.fstat(file.fileno()).st_size - offset)))


def read_tail(path: Path, length: int) -> Tail:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(max(0, size - length))
        return Tail(file.read(length), size)


def list_names(directory: Path, prefix: str) -> list[str]:
    found = (path.name for path in directory.iterdir())
    return sorted(name for name in found if name.startswith(prefix) and not name.endswith(PARTIAL_SUFFIX))


def describe(directory: Path, names: Iterable[str]) -> list[Entry]:
    entries = []
    for name in names:
        with suppress(FileNotFoundError):  # It has just been deleted.
            status = (directory / name).stat()
            entries.append(Entry(name, status.st_size, status.st_mtime))
    return entries


class DirectoryStore(BlobStore):
    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(parents=True, exist_ok=True)

    def discard_unfinished(self) -> None:
        for abandoned in self._root.glob(f"*/*{PARTIAL_SUFFIX}"):
            abandoned.unlink()

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        path = self._root / key
        if not path.parent.is_dir():
            path.parent.mkdir(exist_ok=True)
            fsync(self._root)
        with replacing(path) as file:
            file.writelines(parts)
        pagecache.drop(path)  # The host goes on using the layer's own file.

    def size(self, key: str) -> int | None:
        try:
            return (self._root / key).stat().st_size
        except FileNotFoundError:
            return None

    def read(self, key: str, offset: int, length: int) -> bytes:
        try:
            return read_range(self._root / key, offset, length)
        except FileNotFoundError:
            raise missing(key) from None

    def tail(self, key: str, length: int, *, fresh: bool) -> Tail:
        try:
            return read_tail(self._root / key, length)
        except FileNotFoundError:
            raise missing(key) from None

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    def names(self, kind: str, prefix: str = "") -> list[str]:
        try:
            return list_names(self._root / kind, prefix)
        except FileNotFoundError:
            return []

    def entries(self, kind: str, prefix: str = "") -> list[Entry]:
        return describe(self._root / kind, self.names(kind, prefix))
