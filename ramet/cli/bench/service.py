"""A Ramet of the benchmark's own, and what can be seen of it from outside."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from ramet import home
from ramet.config import Settings
from ramet.errors import RametError

QUIET_WINDOW_S = 0.6  # Longer than the delays before the pools are refilled.
QUIET_TIMEOUT_S = 30
QUIET_CORES = 0.1


@dataclass(frozen=True)
class Service:
    home: Path
    pid: int

    def _processes(self) -> list[Path]:
        found = [Path(f"/proc/{self.pid}")]
        for process in found:
            for children in process.glob("task/*/children"):
                with suppress(OSError):
                    found += (Path(f"/proc/{pid}") for pid in children.read_text().split())
        return found

    def _read_all(self, name: str) -> Iterator[str]:
        for process in self._processes():
            with suppress(OSError):  # It has just ended.
                yield (process / name).read_text()

    def pss_mb(self) -> float:
        """Of the server, its VMs and its helpers together."""
        lines = (line for rollup in self._read_all("smaps_rollup") for line in rollup.splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024

    def stored_mb(self) -> float:
        return sum(path.stat().st_size for path in self.home.glob("blobs/*/*")) / 2**20

    def _cpu_s(self) -> float:
        fields = (stat.rpartition(")")[2].split() for stat in self._read_all("stat"))
        return sum(int(field[11]) + int(field[12]) for field in fields) / os.sysconf("SC_CLK_TCK")

    def settle(self, idle_vms: int = 0) -> None:
        """Wait for background work to end, so that no sample pays for the one before it."""
        deadline = time.monotonic() + QUIET_TIMEOUT_S
        while time.monotonic() < deadline:
            before = self._cpu_s()
            time.sleep(QUIET_WINDOW_S)
            if abs(self._cpu_s() - before) < (QUIET_CORES + 0.02 * idle_vms) * QUIET_WINDOW_S:
                return


@contextmanager
def serving(settings: Settings, directory: Path, warm_pool: int) -> Iterator[Service]:
    """Points the SDK of this process at it."""
    (directory / "url").unlink(missing_ok=True)
    own = {"RAMET_HOME": str(directory), "RAMET_BIND": "127.0.0.1", "RAMET_WARM_POOL": str(warm_pool)}
    log = directory / "log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "ramet", "up", "--port", "0"]
        server = subprocess.Popen(command, env=os.environ | own, stdout=output, stderr=output, start_new_session=True)
    try:
        while not (directory / "url").exists() and server.poll() is None:
            time.sleep(0.05)
        os.environ.update(home.client_environment(settings.model_copy(update={"home": directory})))
        try:
            httpx.get(f"{os.environ['E2B_API_URL']}/health", timeout=None, trust_env=False)
        except httpx.TransportError:
            server.wait()
        if server.poll() is not None:
            raise RametError(f"The benchmark's Ramet did not start:\n{log.read_text()}")
        yield Service(directory, server.pid)
    finally:
        server.terminate()
        server.wait()
