"""A blob store in a directory."""

import os
from collections.abc import Iterable
from pathlib import Path

from ramet.blobs.store import BlobStore
from ramet.errors import NotFound
from ramet.files import PARTIAL_SUFFIX, fsync, replacing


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

    def size(self, key: str) -> int | None:
        try:
            return (self._root / key).stat().st_size
        except FileNotFoundError:
            return None

    def read(self, key: str, offset: int, length: int) -> bytes:
        try:
            with (self._root / key).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), length, offset)
        except FileNotFoundError:
            raise NotFound(f"The blob store has no {key}.") from None

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    def names(self, kind: str) -> list[str]:
        return sorted(path.name for path in (self._root / kind).glob("*") if path.suffix != PARTIAL_SUFFIX)
