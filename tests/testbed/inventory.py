"""What the inventory says of a testbed VM: the production parts if RAMET_TEST_ARTIFACTS has them, else QEMU."""

import hashlib
import os
from pathlib import Path

from ramet.errors import SetupError

DATA_DISK = "/dev/disk/by-id/virtio-data"
SPARE_DISK = "/dev/disk/by-id/virtio-spare"
NO_ARTIFACTS = "RAMET_TEST_ARTIFACTS names no directory with Firecracker and overlaybd"


def artifacts() -> Path | None:
    name = os.environ.get("RAMET_TEST_ARTIFACTS")
    return Path(name).absolute() if name else None


def _only(source: Path, pattern: str) -> Path:
    found = list(source.glob(pattern))
    if len(found) != 1:
        raise SetupError(f"RAMET_TEST_ARTIFACTS={source} must have one {pattern}, and has {len(found)}.")
    return found[0]


def variables() -> dict[str, object]:
    # Small pools and short chains, as every VM inside an emulated one is dear.
    settings = {"warm_pool": 1, "spare_jails": 2, "max_chain_depth": 4}
    dist = {"ramet_dist_dir": Path(name).absolute()} if (name := os.environ.get("RAMET_TEST_DIST")) else {}
    return {"storage_device": DATA_DISK, "hostagent_settings": settings, **dist, **_parts()}


def _parts() -> dict[str, object]:
    if (source := artifacts()) is None:
        return {"ramet_engine": "qemu", "ramet_disks": "qcow2"}
    firecracker, overlaybd = _only(source, "firecracker-v*-x86_64.tgz"), _only(source, "overlaybd-*.x86_64.deb")
    return {
        "ramet_artifacts_dir": source,
        "firecracker_version": firecracker.name.removeprefix("firecracker-v").removesuffix("-x86_64.tgz"),
        "overlaybd_version": overlaybd.name.split("-")[1],
        "overlaybd_package": overlaybd.name,
        "overlaybd_sha256": hashlib.sha256(overlaybd.read_bytes()).hexdigest(),
    }
