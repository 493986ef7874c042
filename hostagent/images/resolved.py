"""An image whose manifest and configuration have been read."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from hostagent.images.blobs import Blob


@dataclass(frozen=True)
class ImageConfig:
    env: Mapping[str, str]
    user: str
    workdir: str
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]


@dataclass(frozen=True)
class ImageLayer:
    blob: str
    """Its digest in a registry, or its path in an archive."""
    size: int
    content: str
    """The digest of its tar with no compression. For overlaybd, that of the blob."""


class Fetch(Protocol):
    async def __call__(self, layer: ImageLayer) -> Blob:
        """Safe to call concurrently. The caller closes the blob's file."""


class Source(ABC):
    """Where an image's layers are."""

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Fetch]: ...


@dataclass(frozen=True)
class ResolvedImage:
    team_id: str
    pinned: str
    """A reference that will always mean this image."""
    digest: str
    """Of its configuration and its layers' contents, wherever it came from."""
    config: ImageConfig
    layers: tuple[ImageLayer, ...]
    is_overlaybd: bool
    source: Source
