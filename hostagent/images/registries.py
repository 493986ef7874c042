"""Images in registries: finding the manifest for a reference, and downloading its layers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import BinaryIO

from hostagent.images.blobs import Blob
from hostagent.images.destinations import Rules, open_pool
from hostagent.images.documents import MANIFEST_TYPES, Hasher, digest_of, native_manifest, resolved_image
from hostagent.images.pace import Paces
from hostagent.images.repository import Repository, Setback, header, read_document
from hostagent.images.resolved import Fetch, ImageLayer, ResolvedImage, Source
from hostagent.images.scratch import Scratch
from hostagent.images.threads import in_thread
from ramet.build_wire import BadImage, Image, Login, RegistryUnavailable
from ramet.config import Settings
from ramet.errors import RametError
from ramet.files import MIB
from ramet.image_names import ImageName

# Before the next mirror is tried.
SHORT_PATIENCE_S = 2
# A download that trickles would keep others from their turn for ever.
MIB_TIMEOUT_S = 120


def _mismatch(repository: Repository, what: str) -> RametError:
    """Behind a mirror, the image's owner has no say in what was sent."""
    kind = RegistryUnavailable if repository.is_mirror else BadImage
    return kind(f"What {repository.host} sent for {what} does not match its digest.")


async def _document(repository: Repository, kind: str, key: str) -> bytes:
    """`key` is a tag or a digest."""
    what = f"{repository.name}{'@' if ':' in key else ':'}{key}"

    async def attempt() -> bytes:
        accept = {"accept": ", ".join(MANIFEST_TYPES) if kind == "manifests" else "*/*"}
        async with repository.get(f"{kind}/{key}", what, accept) as response:
            return await read_document(response)

    async with repository.pace.documents:
        data = await repository.persist(attempt)
    if ":" in key and digest_of(data, key) != key:
        raise _mismatch(repository, what)
    return data


class _Download:
    def __init__(self, repository: Repository, layer: ImageLayer, file: BinaryIO, scratch: Scratch) -> None:
        self._repository, self._layer, self._file, self._scratch = repository, layer, file, scratch
        self._what = f"layer {layer.blob} of {repository.name}"
        self._hasher, self._size = Hasher(layer.blob), 0

    def _start_over(self) -> None:
        self._file.truncate(self._file.seek(0))
        self._hasher, self._size = Hasher(self._layer.blob), 0

    def _append(self, data: bytearray) -> None:
        self._scratch.require_room(len(data))
        self._file.write(data)
        self._hasher.update(data)
        self._size += len(data)
        data.clear()

    async def _receive(self, chunks: AsyncIterator[bytes]) -> None:
        """What is pending at a break is asked for again, so the range that resumes is never an empty one."""
        pending = bytearray()
        async with asyncio.timeout(MIB_TIMEOUT_S) as timeout:
            async for chunk in chunks:
                if len(pending) >= MIB:
                    await in_thread(partial(self._append, pending))
                    timeout.reschedule(asyncio.get_running_loop().time() + MIB_TIMEOUT_S)
                pending += chunk
                if self._size + len(pending) > self._layer.size:
                    raise _mismatch(self._repository, self._what)
        await in_thread(partial(self._append, pending))

    async def _attempt(self) -> None:
        resume = {"range": f"bytes={self._size}-"} if self._size else {}
        async with self._repository.get(f"blobs/{self._layer.blob}", self._what, resume) as response:
            if response.status == HTTPStatus.OK:
                await in_thread(self._start_over)
            elif not header(response, b"content-range").startswith(f"bytes {self._size}-"):
                await in_thread(self._start_over)
                raise Setback("it sends another range than was asked for")
            await self._receive(response.aiter_stream())
        if self._hasher.digest != self._layer.blob and self._size < self._layer.size:
            raise Setback("it sends less of a layer than its manifest says")

    async def run(self) -> None:
        async with self._repository.pace.downloads:
            for _ in range(2):
                await self._repository.persist(self._attempt, lambda: self._size // MIB)
                if self._hasher.digest == self._layer.blob:
                    return
                await in_thread(self._start_over)
        raise _mismatch(self._repository, self._what)


class _Remote(Source):
    def __init__(self, repository: Repository, scratch: Scratch) -> None:
        self._repository, self._scratch = repository, scratch

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Fetch]:
        yield self._download

    async def _download(self, layer: ImageLayer) -> Blob:
        self._scratch.require_room(layer.size)
        file = self._scratch.new_file()
        try:
            await _Download(self._repository, layer, file, self._scratch).run()
            return Blob.whole(file)
        except BaseException:
            file.close()
            raise


class Registries:
    def __init__(self, settings: Settings, scratch: Scratch) -> None:
        self._scratch, self._patience_s = scratch, settings.registry_patience_s
        self._rules, self._paces = Rules(settings), Paces(settings)
        self._pool = open_pool(self._rules, settings)

    def _repositories(self, name: ImageName, login: Login | None) -> list[Repository]:
        """In the order to try. Mirrors take their registry's place, but a login is for the registry alone."""

        def at(host: str, path: str, login: Login | None, is_mirror: bool) -> Repository:
            pace = self._paces.of(host)
            return Repository(self._pool, self._rules, pace, host, path, login, self._patience_s, is_mirror)

        places = (f"{mirror}/{name.repository}".partition("/") for mirror in self._rules.mirrors_of(name.registry))
        mirrors = [at(host, path, None, True) for host, _, path in places]
        if mirrors and (login is None or self._rules.refusal(self._rules.url_of(name.registry))):
            return mirrors
        return [*mirrors, at(name.registry, name.repository, login, False)]

    async def resolve(self, image: Image) -> ResolvedImage:
        name = ImageName.of(image.reference)
        repositories, errors = self._repositories(name, image.login), []
        for repository in repositories:
            if repository is not repositories[-1]:
                repository.patience_s = min(SHORT_PATIENCE_S, self._patience_s)
            try:
                return await self._resolve(repository, name, image.team_id)
            except (BadImage, RegistryUnavailable) as error:
                errors.append(error)
            finally:
                repository.patience_s = self._patience_s
        # A mirror that is down might have had it. The registry's own word is final.
        outages = [error for error in errors if isinstance(error, RegistryUnavailable)]
        raise (outages if outages and repositories[-1].is_mirror else errors)[-1]

    async def _resolve(self, repository: Repository, name: ImageName, team_id: str) -> ResolvedImage:
        read_manifest = partial(_document, repository, "manifests")
        top = await read_manifest(name.digest or name.tag or "")
        config, manifest = await native_manifest(top, read_manifest)
        configuration = await _document(repository, "blobs", config.digest)
        pinned = str(replace(name, tag=None, digest=name.digest or digest_of(top)))
        return resolved_image(team_id, pinned, configuration, manifest.layers, _Remote(repository, self._scratch))

    async def close(self) -> None:
        await self._pool.aclose()
