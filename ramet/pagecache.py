"""Keeping what nobody will read again out of the host's page cache, where it would push out what sandboxes share."""

import os
from contextlib import suppress
from pathlib import Path


def drop(path: Path) -> None:
    """Pages that are mapped stay. Dirty ones start to be written, and stay until the next call. It may block."""
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
