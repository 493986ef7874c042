"""One overlaybd device and its files. Every call blocks, and none may run beside another.

Its directory has the config that the daemon uses, the index of each upper layer that is not sealed, and the config
that a seal puts in place. The daemon ends a seal by renaming that one, so the config in use says which layer is live.
"""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from hostagent.disks import lsmt, quota, tcmu
from hostagent.disks.base import StoredLayer
from hostagent.disks.overlaybd_api import Daemon
from hostagent.snapshots import endpoint
from ramet import pagecache
from ramet.config import Settings
from ramet.errors import Busy, DiskFull, NotFound, RametError, SetupError
from ramet.files import MIB, replacing

# overlaybd numbers a device's layers in 8 bits, and checks that only when it opens the device.
MAX_LOWERS = 254
# The kernel's limit lies this far above the quota, so that the agent usually sees a full layer before the guest does.
QUOTA_GRACE = 16 * MIB
# Plus a SCSI host number. Those are reused, so the filesystem's table of quotas does not grow.
FIRST_PROJECT = 2_000_000_000
IDLE_TIMEOUT_S = 5

Config = dict[str, Any]
Upper = dict[str, str]
"""The paths of a writable layer's data and index."""


@dataclass(frozen=True)
class Site:
    """What the devices of one directory share."""

    settings: Settings
    directory: Path
    bus: tcmu.Bus
    daemon: Daemon
    has_quotas: bool


def _save(path: Path, config: Config) -> None:
    with replacing(path, durable=False) as file:
        file.write(json.dumps(config, ensure_ascii=False).encode())


class OverlaybdDevice:
    node: Path
    upper: Path

    def __init__(self, site: Site, name: str) -> None:
        self.name, self._site = name, site
        self._directory = site.directory / name
        self._config_path, self._next_path = self._directory / "config", self._directory / "next"
        self._tcmu = tcmu.Device(site.bus, name)
        self._config: Config = {}
        self._next: Config | None = None
        self._descriptor: int | None = None
        self._fault: str | None = None

    def prepare(self) -> None:
        """Make the parts that do not depend on the layers."""
        config = f"overlaybd/{self._config_path};{self.name}"
        if len(os.fsencode(config)) > tcmu.MAX_CONFIG_BYTES or set(",;\n") & set(str(self._directory)):
            raise SetupError(
                f"The kernel cannot pass the path {self._config_path} to overlaybd. "
                "Choose a short RAMET_HOME, with no comma or semicolon."
            )
        self._directory.mkdir(mode=0o700)
        self._tcmu.prepare(config)
        if self._site.has_quotas:
            quota.set_limit(self._directory, self._project, self._site.settings.upper_quota_mb * MIB + QUOTA_GRACE)

    def start(self, layers: Sequence[Path | StoredLayer], upper: Path, size_mb: int) -> None:
        self._site.daemon.require()
        result = self._directory / "result"
        self._use(
            {
                "lowers": [
                    {"file": str(layer)} if isinstance(layer, Path) else {"digest": endpoint.blob_name(layer)}
                    for layer in layers
                ],
                "upper": self._new_upper(upper, size_mb),
                "repoBlobUrl": endpoint.url(self._site.settings),
                "download": {"enable": False},
                "resultFile": str(result),
            }
        )
        _save(self._config_path, self._config)
        try:
            self._tcmu.enable()
        except OSError as error:
            reason = result.read_text(errors="replace").removeprefix("failed:") if result.exists() else str(error)
            reason = reason.replace(self._config["repoBlobUrl"], "")  # It has the endpoint's secret.
            on_demand = any(isinstance(layer, StoredLayer) for layer in layers)
            cure = "Check that `ramet layers` runs, and see its log" if on_demand else "See overlaybd's log"
            raise RametError(f"overlaybd cannot open the disk: {reason}. {cure}.") from None
        self._tcmu.attach()
        self.node, self._descriptor = self._tcmu.open()

    def adopt(self, upper: Path, staged: Path | None) -> None:
        if not (self._tcmu.is_attached and self._config_path.exists()):
            raise NotFound(f"Disk {self.name} is gone: the host has restarted, or the disk was being closed.")
        self._site.daemon.settle()
        self._use(json.loads(self._config_path.read_bytes()))
        if self.upper not in (upper, staged):
            raise NotFound(f"Disk {self.name} writes to {self.upper.name}, which is not its sandbox's layer.")
        self._unstage()
        self._charge(self._config["upper"])  # A seal lifts the quota first.
        self.node, self._descriptor = self._tcmu.open()

    def _use(self, config: Config) -> None:
        self._config, self.upper = config, Path(config["upper"]["data"])

    def _new_upper(self, data: Path, size_mb: int) -> Upper:
        index = self._directory / f"{data.name}.index"
        lsmt.create_upper(data, index, size_mb * MIB)
        upper = {"data": str(data), "index": str(index)}
        self._charge(upper)
        return upper

    @property
    def _project(self) -> int:
        return FIRST_PROJECT + self._tcmu.host_number

    def _charge(self, upper: Upper) -> None:
        """The index too, since discards grow only that. overlaybd ignores a failed write to it, and would seal without
        that extent, but a layer that has met the kernel's limit is over its quota for good, and so is never sealed.
        """
        if self._site.has_quotas:
            project = self._project
            for path in upper.values():
                quota.assign(Path(path), project)

    def _discharge(self, upper: Upper) -> None:
        if self._site.has_quotas:
            for path in map(Path, upper.values()):
                with suppress(FileNotFoundError):  # A layer's owner may have deleted it.
                    quota.assign(path, quota.project_of(path.parent))

    def _unstage(self) -> None:
        """Drop what was staged and never used, and the indexes of layers that are sealed."""
        self._next = None
        with suppress(FileNotFoundError):
            self._discharge(json.loads(self._next_path.read_bytes())["upper"])
            self._next_path.unlink()
        for index in self._directory.glob("*.index"):
            if str(index) != self._config["upper"]["index"]:
                index.unlink()

    def stage(self, next_upper: Path, size_mb: int) -> None:
        if len(self._config["lowers"]) >= MAX_LOWERS:
            raise RametError(f"The disk has {MAX_LOWERS} layers, the most that overlaybd takes.")
        self._unstage()
        lowers = [*self._config["lowers"], {"file": str(self.upper)}]
        config = {**self._config, "lowers": lowers, "upper": self._new_upper(next_upper, size_mb)}
        _save(self._next_path, config)
        self._next = config
        # What is written back now, while the VM runs, does not hold up the seal.
        self._flush()

    def over_quota(self) -> str | None:
        """The one call that may run beside the others."""
        quota_mb = self._site.settings.upper_quota_mb
        used = 0
        for path in self._config["upper"].values():
            with suppress(FileNotFoundError):  # The disk is being closed.
                # Each second for every sandbox, and a Path would cost several times what the call does.
                used += os.stat(path).st_size - lsmt.HEADER_SIZE  # noqa: PTH116
        if used > quota_mb * MIB:
            return f"it wrote over {quota_mb} MiB to its disk since its last snapshot (RAMET_UPPER_QUOTA_MB)"
        return self._fault

    def drop_cache(self) -> None:
        """The device has a cache of its own, even of the layers that it shares, and the daemon's writes are cached."""
        if self._descriptor is not None:
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            pagecache.drop(self.upper)

    def _flush(self) -> None:
        assert self._descriptor is not None
        try:
            # A descriptor is told of each failed write since it was opened, whoever else was told. But only once.
            os.fsync(self._descriptor)
        except OSError as error:
            self._fault = f"writes to its disk failed ({error.strerror}), most likely as the host's disk is full"
        if reason := self.over_quota():
            raise DiskFull(f"The sandbox cannot be captured: {reason}.")

    def seal(self) -> None:
        assert self._next is not None
        self._flush()
        # A seal renumbers the layers, so a read that is waiting for one of them would go on in the wrong file.
        if not tcmu.wait_until_idle(self.node, IDLE_TIMEOUT_S):
            raise Busy("The disk is still waiting for a read. Check that overlaybd and `ramet layers` run.")
        self._discharge(self._config["upper"])  # The seal appends to it, and must not meet the quota.
        size = self.upper.stat().st_size
        status = self._site.daemon.seal(self.name, self._next_path)
        staged, self._next = self._next, None
        if not self._next_path.exists():
            self._use(staged)
        elif (
            status == HTTPStatus.INTERNAL_SERVER_ERROR
            and self.upper.stat().st_size >= size + lsmt.HEADER_SIZE
            and lsmt.ends_with_trailer(self.upper)
        ):
            # Only the daemon's last step failed.
            self._use(staged)
            try:
                self._next_path.rename(self._config_path)
            except OSError as error:
                # A restarted daemon would append to the sealed layer, so the sandbox must not go on.
                self._fault = f"its disk's config could not be saved ({error.strerror})"
                raise
        else:
            # Whatever it appended is dead data in a log, and a restarted daemon opens the old config.
            self._charge(self._config["upper"])
            answer = f"answered {status}" if status else "did not answer"
            raise RametError(f"overlaybd did not seal the disk: it {answer}. Its log says why.")

    def remove(self) -> None:
        """Whatever parts of it exist, whichever process made them. Layers stay."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        if self._site.has_quotas:
            for path in (self._config_path, self._next_path):
                with suppress(FileNotFoundError, ValueError):  # A power cut can leave it empty.
                    self._discharge(json.loads(path.read_bytes())["upper"])
            # Now, as the project's number passes to another device once the target is gone.
            if self._tcmu.is_prepared:
                quota.set_limit(self._site.directory, self._project, 0)
        self._tcmu.remove()
        with suppress(FileNotFoundError):
            shutil.rmtree(self._directory)
