"""The `images/` directory of `make dist`, which spares a host from building anything."""

import hashlib
import platform
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from ramet.errors import SetupError

INDEX = "image.json"
FORMAT_VERSION = 1
_CURE = "Set RAMET_IMAGES to a whole copy of the images directory that `make dist` writes."


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def layer_name(disk_format: str) -> str:
    return f"base.{disk_format}"


class _Versioned(BaseModel):
    format_version: int


class Index(_Versioned):
    architecture: str
    sha256: dict[str, str]
    """Of every other file, by its path within the directory."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / INDEX
        try:
            text = path.read_bytes()
            if (version := _Versioned.model_validate_json(text).format_version) != FORMAT_VERSION:
                raise SetupError(f"{path} has format version {version}, which this Ramet does not know. Upgrade it.")
            return cls.model_validate_json(text)
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}. {_CURE}") from None
        except ValidationError:
            raise SetupError(f"{path} is not an index of images. {_CURE}") from None


def _needed(directory: Path, disk_format: str) -> dict[str, str]:
    index, layer = Index.read(directory), layer_name(disk_format)
    if index.architecture != platform.machine():
        raise SetupError(
            f"{directory} is for {index.architecture}, and this host is {platform.machine()}. "
            f"Use the output of `make dist ARCH={platform.machine()}`."
        )
    for name in (layer, "kernel/vmlinuz", "kernel/release"):
        if name not in index.sha256:
            raise SetupError(f"{directory} was made without {name}. Run `make dist` again: it says what it leaves out.")
    return {name: digest for name, digest in index.sha256.items() if name == layer or name.startswith("kernel/")}


def digest(directory: Path, disk_format: str) -> str:
    """Changes with the kernel and with that format's layer. Only the index is read."""
    return hashlib.sha256(repr(sorted(_needed(directory, disk_format).items())).encode()).hexdigest()


def verify(directory: Path, disk_format: str) -> None:
    needed = _needed(directory, disk_format)
    for name, expected in needed.items():
        try:
            matches = sha256_of(directory / name) == expected
        except OSError as error:
            raise SetupError(f"Cannot read {directory / name}: {error.strerror}. {_CURE}") from None
        if not matches:
            raise SetupError(f"{directory / name} is not the file that {INDEX} describes. {_CURE}")
    # Whatever lies in kernel/ is booted, and a module left over from another kernel would stop every guest.
    for path in (directory / "kernel").rglob("*"):
        if path.is_file() and str(path.relative_to(directory)) not in needed:
            raise SetupError(f"{path} is not in {INDEX}, so it is left from other images. Delete it.")
