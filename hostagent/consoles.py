"""The serial logs of VMs that died, for the operator."""

from contextlib import suppress
from pathlib import Path

MAX_LOGS = 256


class ConsoleLogs:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def keep(self, sandbox_id: str, console: bytes) -> Path:
        path = self._directory / f"{sandbox_id}.log"
        with suppress(OSError):  # A full disk must not get in the way of clearing up.
            self._directory.mkdir(exist_ok=True)
            path.write_bytes(console)
            for oldest in sorted(self._directory.iterdir(), key=lambda log: log.stat().st_mtime_ns)[:-MAX_LOGS]:
                oldest.unlink()
        return path
