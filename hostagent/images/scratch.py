"""Room on the host's disk for what a pull needs only while it runs."""

import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from ramet.config import Settings
from ramet.errors import DiskFull
from ramet.files import MIB


class Scratch:
    def __init__(self, directory: Path, settings: Settings) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        self.directory, self._reserve_mb = directory, settings.disk_reserve_mb

    def require_room(self, size: int) -> None:
        free_mb = shutil.disk_usage(self.directory).free // MIB
        if free_mb < self._reserve_mb + size // MIB:
            raise DiskFull(
                f"The host's disk has no room for the image: {free_mb} MiB are free, RAMET_DISK_RESERVE_MB keeps "
                f"{self._reserve_mb} for running sandboxes, and it needs {size // MIB} more."
            )

    def new_file(self) -> BinaryIO:
        """It has no name, so not even a crash leaves it behind."""
        return tempfile.TemporaryFile(dir=self.directory)
