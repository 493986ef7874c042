"""The interface to a disk back end. Callers name and own every layer file; a back end only fills them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path


class Disk(ABC):
    """The disk of one VM."""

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
        it is still the upper one.
        """

    @abstractmethod
    async def close(self) -> None:
        """Release what the disk holds, once its VM is gone. Repeatable."""


class Disks(ABC):
    format: str
    """Recorded in manifests."""

    @abstractmethod
    async def open(self, layers: Sequence[Path], upper: Path, size_mb: int) -> Disk:
        """Put a new, empty layer on `layers`, which are given bottom first and are only ever read."""

    @abstractmethod
    async def import_raw(self, image: Path, layer: Path) -> None:
        """Make a bottom layer from a raw disk image."""

    @abstractmethod
    async def squash(self, layers: Sequence[Path], keep: int, merged: Path, size_mb: int) -> None:
        """Make one layer that, on top of the first `keep` of `layers`, reads as all of them do. `keep` is 0 or 1."""
