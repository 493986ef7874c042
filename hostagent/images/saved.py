"""An image in an uploaded archive: what `docker save` writes, or an OCI layout in a tar."""

import os
import posixpath
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from pydantic import ConfigDict
from pydantic.alias_generators import to_pascal

from hostagent.images.blobs import BadArchive, Blob
from hostagent.images.documents import (
    MAX_DOCUMENT_BYTES,
    Descriptor,
    Document,
    ImageManifest,
    digest_of,
    native_manifest,
    resolved_image,
)
from hostagent.images.entries import Kind
from hostagent.images.resolved import Fetch, ImageLayer, ResolvedImage, Source
from hostagent.images.scratch import Scratch
from hostagent.images.tar import Tar, inside_root
from hostagent.images.threads import exhaust, in_thread
from ramet.build_wire import BadImage, Image
from ramet.config import Settings
from ramet.files import MIB

# An image has about four members for each layer.
MAX_MEMBERS = 20_000
MAX_NAME = 512


class _Saved(Document):
    model_config = ConfigDict(alias_generator=to_pascal)

    config: str
    layers: tuple[str, ...] = ()


class _SavedList(Document):
    images: tuple[_Saved, ...]


def _path_of(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


class _Members:
    def __init__(self) -> None:
        self._files: dict[str, Blob] = {}
        self._links: dict[str, str] = {}

    def scan(self, archive: Blob) -> Iterator[bytes]:
        tar = Tar(archive.chunks())
        for count, entry in enumerate(tar):
            if count >= MAX_MEMBERS or max(len(entry.path), len(entry.target)) > MAX_NAME:
                raise BadImage("The archive is not a saved image: it has too many members, or too long a name.")
            if entry.kind == Kind.FILE:
                self._files[entry.path] = Blob(archive.file, tar.offset, entry.size)
            elif entry.kind == Kind.HARD_LINK:
                self._links[entry.path] = entry.target
            elif entry.kind == Kind.SYMLINK:  # Docker saves a layer that comes twice as one.
                self._links[entry.path] = posixpath.normpath(posixpath.join(entry.path, "..", entry.target))
            yield from (b"" for _ in entry.data)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def blob(self, name: str) -> Blob:
        path = inside_root(name)
        if not (found := self._files.get(self._links.get(path, path))):
            raise BadImage(f"The archive lacks {name[:200]!r}.")
        return found

    async def document(self, name: str) -> bytes:
        blob = self.blob(name)
        if blob.size > MAX_DOCUMENT_BYTES:
            raise BadImage(f"The archive's {name[:200]!r} is over {MAX_DOCUMENT_BYTES // MIB} MiB.")
        return await in_thread(lambda: blob.read(0, blob.size))

    async def by_digest(self, digest: str) -> bytes:
        data = await self.document(_path_of(digest))
        if digest_of(data, digest) != digest:
            raise BadImage(f"The archive's {digest} does not match its digest.")
        return data


class SavedImage(Source):
    def __init__(self, path: Path, scratch: Scratch, settings: Settings) -> None:
        self._path, self._scratch, self._max_mb = path, scratch, settings.max_image_mb

    def _decompress(self, archive: Blob, plain: BinaryIO) -> Iterator[bytes]:
        for chunk in archive.plain_chunks():
            if plain.tell() + len(chunk) > self._max_mb * MIB:
                raise BadImage(f"The archive holds over {self._max_mb} MiB (RAMET_MAX_IMAGE_MB).")
            self._scratch.require_room(len(chunk))
            plain.write(chunk)
            yield chunk

    @asynccontextmanager
    async def _members(self) -> AsyncIterator[_Members]:
        with ExitStack() as files:
            archive, members = Blob.whole(files.enter_context(self._path.open("rb"))), _Members()
            try:
                if archive.is_compressed:
                    plain = files.enter_context(self._scratch.new_file())
                    await exhaust(self._decompress(archive, plain))
                    archive = Blob.whole(plain)
                await exhaust(members.scan(archive))
                yield members
            except BadArchive as error:
                raise BadImage(str(error)) from None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Fetch]:
        async def fetch(layer: ImageLayer) -> Blob:
            blob = members.blob(layer.blob)
            return replace(blob, file=os.fdopen(os.dup(blob.file.fileno()), "rb"))

        async with self._members() as members:
            yield fetch

    async def resolve(self, image: Image) -> ResolvedImage:
        async with self._members() as members:
            index = await members.document("index.json") if "index.json" in members else b"{}"
            if listed := ImageManifest.parse(index, "index").manifests:
                _require_one({each.digest for each in listed if "platform" not in each.model_fields_set})
                config, manifest = await native_manifest(index, members.by_digest)
                configuration = await members.by_digest(config.digest)
                return resolved_image(image.team_id, image.reference, configuration, manifest.layers, self, _path_of)
            if "manifest.json" not in members:
                raise BadImage(
                    "The archive is not a saved image: it has no index.json and no manifest.json. "
                    "Make it with `docker save`, not `docker export`."
                )
            images = _SavedList.parse(b'{"images": %s}' % await members.document("manifest.json"), "manifest").images
            _require_one({each.config for each in images})
            if not images:
                raise BadImage("The archive holds no image.")
            # This form gives layers no digests of their own. Their contents are checked against the configuration.
            paths = {digest_of(name.encode()): name for name in images[0].layers}
            layers = [Descriptor(digest=digest_of(n.encode()), size=members.blob(n).size) for n in images[0].layers]
            configuration = await members.document(images[0].config)
            return resolved_image(image.team_id, image.reference, configuration, layers, self, paths.__getitem__)


def _require_one(images: set[str]) -> None:
    if len(images) > 1:
        raise BadImage(f"The archive holds {len(images)} images. Save only one.")
