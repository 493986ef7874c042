"""Indexes, manifests and configurations, in OCI's and in Docker's form."""

import hashlib
import platform
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic.alias_generators import to_camel, to_pascal

from hostagent.images.resolved import ImageConfig, ImageLayer, ResolvedImage, Source
from ramet.build_wire import BadImage
from ramet.files import MIB

MAX_DOCUMENT_BYTES = 8 * MIB
MAX_NESTING = 4
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
# Those that every processor of the architecture runs.
_PLAIN_VARIANTS = ("", "v1", "v8")
_CONFIG_TYPES = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
_OVERLAYBD = "containerd.io/snapshot/overlaybd/"

Digest = Annotated[str, StringConstraints(pattern=r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$")]
Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]


class Hasher:
    """Makes a digest with the algorithm of another."""

    def __init__(self, like: str) -> None:
        self._state = hashlib.new(like.partition(":")[0])
        self.update = self._state.update

    @property
    def digest(self) -> str:
        return f"{self._state.name}:{self._state.hexdigest()}"


def digest_of(data: bytes, like: str = "sha256") -> str:
    hasher = Hasher(like)
    hasher.update(data)
    return hasher.digest


class Document(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Go writes an empty list as null."""
        return {key: value for key, value in fields.items() if value is not None} if type(fields) is dict else fields

    @classmethod
    def parse(cls, data: bytes, what: str) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as invalid:
            first = invalid.errors()[0]
            place = ".".join(map(str, first["loc"]))[:100]
            raise BadImage(f"The image's {what} is malformed: {place}{': ' if place else ''}{first['msg']}.") from None


class Platform(Document):
    os: str = "linux"
    architecture: str = ARCHITECTURE
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.os or 'linux'}/{self.architecture or ARCHITECTURE}"[:50]


NATIVE = Platform().name


class Descriptor(Document):
    media_type: str = ""
    digest: Digest
    size: int = Field(ge=0)
    platform: Platform = Platform()
    annotations: dict[str, str] = {}


class ImageManifest(Document):
    """Or an index, which has `manifests`."""

    schema_version: int = 2
    manifests: tuple[Descriptor, ...] = ()
    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] = ()


class _Defaults(Document):
    model_config = ConfigDict(alias_generator=to_pascal)

    env: tuple[Text, ...] = ()
    user: Text = ""
    working_dir: Text = ""
    entrypoint: tuple[Text, ...] = ()
    cmd: tuple[Text, ...] = ()


class _Root(Document):
    diff_ids: tuple[Digest, ...] = Field(default=(), alias="diff_ids")


class _Configuration(Platform):
    config: _Defaults = _Defaults()
    rootfs: _Root


async def native_manifest(data: bytes, read: Callable[[str], Awaitable[bytes]]) -> tuple[Descriptor, ImageManifest]:
    """From a manifest or an index to this host's manifest, with its configuration's descriptor."""
    for _ in range(MAX_NESTING):
        manifest = ImageManifest.parse(data, "manifest")
        if manifest.schema_version != 2:
            raise BadImage("The image's manifest is not of schema version 2. Push it again with a current tool.")
        if manifest.config and manifest.config.media_type in _CONFIG_TYPES:
            return manifest.config, manifest
        if not manifest.manifests:
            raise BadImage("It is not a container image: its manifest names no image configuration.")
        fitting = [each for each in manifest.manifests if each.platform.name == NATIVE]
        if not fitting:
            offered = ", ".join(sorted({each.platform.name for each in manifest.manifests} - {"unknown/unknown"})[:20])
            raise BadImage(f"The image has no variant for {NATIVE}, only for {offered}.")
        data = await read(min(fitting, key=lambda each: each.platform.variant not in _PLAIN_VARIANTS).digest)
    raise BadImage(f"The image's indexes are nested over {MAX_NESTING} deep.")


def _is_overlaybd(layers: Sequence[Descriptor]) -> bool:
    for layer in layers:
        if any(key.startswith(_OVERLAYBD) and key.endswith("/target-digest") for key in layer.annotations):
            raise BadImage("The image is in overlaybd's TurboOCI format. Use the image that it was made from.")
        if layer.media_type and (".tar" not in layer.media_type or layer.media_type.endswith("+encrypted")):
            raise BadImage(f"The image has a layer of type {layer.media_type[:100]}, which is no tar that can be read.")
    native = [f"{_OVERLAYBD}blob-digest" in layer.annotations for layer in layers]
    if any(native) and not all(native):
        raise BadImage("The image has ordinary layers and overlaybd layers. Convert all of it.")
    return any(native)


def resolved_image(
    team_id: str,
    pinned: str,
    configuration: bytes,
    layers: Sequence[Descriptor],
    source: Source,
    blob_of: Callable[[str], str] = str,
) -> ResolvedImage:
    """`blob_of` gives the source's name for a digest."""
    parsed = _Configuration.parse(configuration, "configuration")
    if parsed.name != NATIVE:
        raise BadImage(f"The image is for {parsed.name}, and this host runs {NATIVE}.")
    # This one holds a trace for prefetching, and no part of the disk.
    layers = [layer for layer in layers if layer.annotations.get(f"{_OVERLAYBD}acceleration-layer") != "yes"]
    is_overlaybd = _is_overlaybd(layers)
    contents = [layer.digest for layer in layers] if is_overlaybd else list(parsed.rootfs.diff_ids)
    if len(contents) != len(layers):
        raise BadImage(f"The image has {len(layers)} layers, and its configuration lists {len(contents)}.")
    defaults = parsed.config
    env = {name: value for name, equals, value in (pair.partition("=") for pair in defaults.env) if name and equals}
    return ResolvedImage(
        team_id,
        pinned,
        digest_of(" ".join([digest_of(configuration), *contents]).encode()),
        ImageConfig(env, defaults.user, defaults.working_dir, defaults.entrypoint, defaults.cmd),
        tuple(ImageLayer(blob_of(a.digest), a.size, content) for a, content in zip(layers, contents, strict=True)),
        is_overlaybd,
        source,
    )
