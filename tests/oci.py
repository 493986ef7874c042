"""Small container images, made offline from this machine's Debian packages.

    image = busybox(Env=["A=1"]).adding(layer(file("etc/motd", "hello"), whiteout("bin/vi")), WorkingDir="/srv")
    reference = registry.push("team/app:v1", image)  # See tests/registry.py.
    archive = docker_archive(image)

The same arguments give the same bytes, and so the same digests.
"""

import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath

import pytest
import zstandard

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MTIME = 1_600_000_000
OCI_INDEX, OCI_MANIFEST = "application/vnd.oci.image.index.v1+json", "application/vnd.oci.image.manifest.v1+json"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def program(name, package):
    return shutil.which(name) or pytest.skip(f"it needs {name}: `sudo apt install {package}`")


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def member(name, kind, data=b"", **attributes):
    """`attributes` are those of a TarInfo: mode, uid, gid, mtime, pax_headers and so on."""
    info = tarfile.TarInfo(name)
    for key, value in ({"type": kind, "size": len(data), "mtime": MTIME} | attributes).items():
        setattr(info, key, value)
    return info, data


def file(name, data=b"", mode=0o644, **attributes):
    return member(name, tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, mode=mode, **attributes)


def directory(name, mode=0o755, **attributes):
    return member(name, tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(name, target, **attributes):
    return member(name, tarfile.SYMTYPE, linkname=target, mode=0o777, **attributes)


def hard_link(name, target, **attributes):
    return member(name, tarfile.LNKTYPE, linkname=target, **attributes)


def whiteout(name):
    path = PurePosixPath(name)
    return file(str(path.with_name(f".wh.{path.name}")))


def opaque(name):
    return file(f"{name}/.wh..wh..opq")


def tar(*members, format=tarfile.PAX_FORMAT):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=format) as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


@dataclass(frozen=True)
class Layer:
    plain: bytes
    compression: str = "gzip"
    """Or "zstd", or "" for none."""
    annotations: dict = field(default_factory=dict)

    @property
    def blob(self):
        if self.compression == "gzip":
            return gzip.compress(self.plain, 1, mtime=0)
        return zstandard.compress(self.plain) if self.compression else self.plain


def layer(*members, compression="gzip"):
    return Layer(tar(*members), compression)


def _descriptor(media_type, data, **more):
    return {"mediaType": media_type, "digest": digest_of(data), "size": len(data), **more}


@dataclass(frozen=True)
class Image:
    layers: tuple
    config: dict = field(default_factory=dict)
    """As in an image's configuration: Env, User, WorkingDir, Entrypoint, Cmd."""
    architecture: str = ARCHITECTURE
    docker: bool = False
    """Docker's media types, in place of OCI's."""

    def adding(self, *layers, **config):
        return replace(self, layers=(*self.layers, *layers), config=self.config | config)

    @property
    def media_type(self):
        return DOCKER_MANIFEST if self.docker else OCI_MANIFEST

    @property
    def configuration(self):
        root = {"type": "layers", "diff_ids": [digest_of(each.plain) for each in self.layers]}
        return json.dumps(
            {"architecture": self.architecture, "os": "linux", "config": self.config, "rootfs": root}
        ).encode()

    @property
    def blobs(self):
        return [self.configuration, *(each.blob for each in self.layers)]

    def _layer_descriptor(self, each):
        kind = f"application/vnd.oci.image.layer.v1.tar+{each.compression}".rstrip("+")
        more = {"annotations": each.annotations} if each.annotations else {}
        return _descriptor(
            "application/vnd.docker.image.rootfs.diff.tar.gzip" if self.docker else kind, each.blob, **more
        )

    @property
    def manifest(self):
        kind = "docker.container.image.v1" if self.docker else "oci.image.config.v1"
        parts = {
            "config": _descriptor(f"application/vnd.{kind}+json", self.configuration),
            "layers": [self._layer_descriptor(each) for each in self.layers],
        }
        return json.dumps({"schemaVersion": 2, "mediaType": self.media_type, **parts}).encode()

    @property
    def digest(self):
        return digest_of(self.manifest)


@dataclass(frozen=True)
class Index:
    """One image for each architecture."""

    images: tuple
    docker: bool = False

    @property
    def media_type(self):
        return DOCKER_INDEX if self.docker else OCI_INDEX

    @property
    def manifest(self):
        manifests = [
            _descriptor(each.media_type, each.manifest, platform={"os": "linux", "architecture": each.architecture})
            for each in self.images
        ]
        return json.dumps({"schemaVersion": 2, "mediaType": self.media_type, "manifests": manifests}).encode()

    @property
    def digest(self):
        return digest_of(self.manifest)


def docker_archive(image):
    """As `docker save` wrote it before version 25."""
    names = [f"{digest_of(each.plain)[7:]}/layer.tar" for each in image.layers]
    manifest = [{"Config": "config.json", "RepoTags": ["app:latest"], "Layers": names}]
    layers = [file(name, each.plain) for name, each in zip(names, image.layers, strict=True)]
    return tar(*layers, file("config.json", image.configuration), file("manifest.json", json.dumps(manifest)))


def oci_archive(top):
    """An OCI layout of an Image or an Index, in a tar."""
    images = top.images if isinstance(top, Index) else (top,)
    blobs = {digest_of(data): data for each in images for data in (top.manifest, each.manifest, *each.blobs)}
    index = {"schemaVersion": 2, "manifests": [_descriptor(top.media_type, top.manifest)]}
    return tar(
        file("oci-layout", '{"imageLayoutVersion": "1.0.0"}'),
        *(file(f"blobs/sha256/{digest[7:]}", data) for digest, data in blobs.items()),
        file("index.json", json.dumps(index)),
    )


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _busybox_in(place):
    busybox = program("busybox", "busybox-static")
    applets = [name for name in _output(busybox, "--list").split() if name != "busybox"]
    binary = file(f"{place}/busybox", Path(busybox).read_bytes(), 0o755)
    return [directory(place), binary, *(symlink(f"{place}/{name}", "busybox") for name in applets)]


def _accounts(shell):
    users = f"root:x:0:0:root:/root:{shell}\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
    return [
        directory("etc"),
        file("etc/passwd", users),
        file("etc/group", "root:x:0:\nnogroup:x:65534:\n"),
        directory("root", 0o700),
        directory("tmp", 0o1777),
    ]


@cache
def _busybox_layer():
    return layer(*_busybox_in("bin"), *_accounts("/bin/sh"))


def busybox(**config):
    """A static busybox in /bin. It has no bash, no libc, no package manager and no `user`."""
    return Image((_busybox_layer(),), config)


@cache
def _musl_layer():
    loader = Path(f"/lib/ld-musl-{platform.machine()}.so.1")
    with tempfile.TemporaryDirectory() as name:
        source, built = Path(name, "hello.c"), Path(name, "hello")
        source.write_text('#include <stdio.h>\nint main(void) { puts("hello from musl"); }\n')
        _output(program("musl-gcc", "musl-tools"), "-s", "-o", built, source)
        hello = file("usr/local/bin/hello", built.read_bytes(), 0o755)
    return layer(file(f"lib/{loader.name}", loader.read_bytes(), 0o755), hello)


def musl(**config):
    """Like Alpine: busybox, musl, and /usr/local/bin/hello, which is linked to it and prints "hello from musl"."""
    return busybox(**config).adding(_musl_layer())


@cache
def _debian_layer():
    libraries = re.findall(r"(?:/usr)?(/lib\S+)", _output("ldd", "/bin/bash"))
    return layer(
        *(symlink(name, f"usr/{name}") for name in ("bin", "lib", "lib64")),
        *_busybox_in("usr/bin"),
        file("usr/bin/bash", Path("/bin/bash").read_bytes(), 0o755),
        *(file(f"usr{name}", Path(name).read_bytes(), 0o755) for name in libraries),
        *_accounts("/bin/bash"),
        file("etc/profile", Path("/usr/share/base-files/profile").read_bytes()),
    )


def gnu(*names):
    """A layer for `debian()`, with these programs of this machine's in place of busybox's."""
    programs = [shutil.which(name) for name in names]
    libraries = {name for each in programs for name in re.findall(r"\s(?:/usr)?(/lib\S+)", _output("ldd", each))}
    return layer(
        *(file(f"usr/bin/{Path(each).name}", Path(each).read_bytes(), 0o755) for each in programs),
        *(file(f"usr{name}", Path(name).read_bytes(), 0o755) for name in sorted(libraries)),
    )


def debian(**config):
    """Debian's bash, glibc and /etc/profile (which replaces PATH) in a merged /usr. Other programs are busybox's."""
    return Image((_debian_layer(),), config)
