"""Writing files so that a crash leaves either the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ramet.ids import new_id

PARTIAL_SUFFIX = ".partial"
MIB = 1 << 20


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    return path.with_name(f"{path.name}.{new_id()}{PARTIAL_SUFFIX}")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a new private file that takes the place of `path` if the block ends well."""
    partial = partial_name(path)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.rename(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        fsync(path.parent)


def write_durably(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
