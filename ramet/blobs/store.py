"""The interface to wherever snapshots are kept for good."""

from abc import ABC, abstractmethod
from collections.abc import Iterable


class BlobStore(ABC):
    """Immutable blobs under keys of the form `kind/name`. Calls block, and may come from several threads at once."""

    @abstractmethod
    def put(self, key: str, parts: Iterable[bytes]) -> None:
        """Store a blob. It appears whole or not at all, and survives a power cut once this returns."""

    @abstractmethod
    def size(self, key: str) -> int | None:
        """The blob's size in bytes, or None if there is no such blob."""

    @abstractmethod
    def read(self, key: str, offset: int, length: int) -> bytes:
        """A range of a blob, cut short at its end. Raises NotFound if there is no such blob."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a blob. Repeatable."""

    @abstractmethod
    def names(self, kind: str) -> list[str]:
        """The name of every whole blob of a kind."""

    @abstractmethod
    def discard_unfinished(self) -> None:
        """Free what interrupted `put` calls left. None may be under way."""
