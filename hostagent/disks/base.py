"""The interface to a disk back end. Callers name and own every layer file; a back end only fills them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class StoredLayer:
    """A layer that is in the blob store and has no file on this host."""

    id: str
    digest: str


class Disk(ABC):
    """The disk of one VM."""

    name: str = ""
    """What `Disks.adopt` finds it by. It never changes."""
    upper: Path
    """The layer that takes its writes now."""
    device: Path | None = None
    """A raw block device, if the back end makes one."""

    @abstractmethod
    async def stage(self, next_upper: Path) -> None:
        """Do what a seal needs that can be done while the VM runs. Replaces an earlier layer that was never used."""

    @abstractmethod
    async def seal(self) -> None:
        """With the VM paused, send later writes to the staged layer.

        The old upper file is then a complete layer that never changes again, though not yet synced. If this raises,
        `upper` says which of the two files takes the writes.
        """

    @property
    def reads_can_wait(self) -> bool:
        """Whether its VM would be held up, when it is paused, by a read that waits for the blob store."""
        return False

    async def finish_reads(self) -> None:  # noqa: B027
        """Wait briefly for such reads, and raise StoreUnavailable if one is still under way."""

    def over_quota(self) -> str | None:
        """A clause that says why the disk can take no more writes, if that is so. Cheap enough to poll."""
        return None

    @abstractmethod
    async def drop_cache(self) -> None:
        """Empty the host's cache of what only this disk holds, as `pagecache.drop` does. Harmless once it is closed."""

    @abstractmethod
    async def close(self) -> None:
        """Release what the disk holds, once its VM is gone. Repeatable."""


class Disks(ABC):
    format: str
    """Recorded in manifests."""
    loads_on_demand = False
    """Whether `open` takes a `StoredLayer`."""

    @abstractmethod
    async def open(self, layers: Sequence[Path | StoredLayer], upper: Path, size_mb: int) -> Disk:
        """Put a new, empty layer on `layers`, which are given bottom first and are only ever read."""

    async def prefetch(self, layers: Sequence[Path | StoredLayer]) -> None:  # noqa: B027
        """Bring to this host what earlier starts on these layers read. `open` does so too, without waiting for it."""

    @abstractmethod
    async def adopt(self, name: str, upper: Path, staged: Path | None, size_mb: int) -> Disk:
        """Take over a disk that an earlier agent left open, or raise NotFound.

        That agent may have died during a seal, so the disk's `upper` is either `upper` or `staged`. In the second case
        `upper` is a complete layer. Nothing is staged on the disk that is returned.
        """

    async def reclaim(self) -> None:  # noqa: B027
        """Remove what an earlier agent left and nobody adopted. Call it once, after every `adopt` and before `open`."""

    async def close(self) -> None:  # noqa: B027
        """Release what was made ahead of time. Open disks stay as they are, for the next agent to adopt."""

    @abstractmethod
    async def import_raw(self, image: Path, layer: Path) -> None:
        """Make a bottom layer from a raw disk image."""

    @abstractmethod
    async def squash(self, layers: Sequence[Path], keep: int, merged: Path, size_mb: int) -> None:
        """Make one layer that, on top of the first `keep` of `layers`, reads as all of them do.

        Those first layers are not read, and need have no files.
        """
