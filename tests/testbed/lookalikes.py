"""Files with the names and layout of upstream's releases, for testing how they are fetched and verified."""

import hashlib
import io
import json
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

OVERLAYBD = "overlaybd-1.0.18-lookalike.x86_64.deb"


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write(directory: Path, firecracker_versions: Iterable[str]) -> None:
    for version in firecracker_versions:
        build = f"v{version}-x86_64"
        path = directory / f"firecracker-{build}.tgz"
        with tarfile.open(path, "w:gz") as archive:
            for program in ("firecracker", "jailer"):
                script = f"#!/bin/sh\necho {program} {version}\n".encode()
                member = tarfile.TarInfo(f"release-{build}/{program}-{build}")
                member.size = len(script)
                archive.addfile(member, io.BytesIO(script))
        Path(f"{path}.sha256.txt").write_text(f"{_sha256(path)}  {path.name}\n")

    with tempfile.TemporaryDirectory() as tree:
        (control := Path(tree, "DEBIAN")).mkdir()
        control.chmod(0o755)
        fields = "Package: overlaybd\nVersion: 1.0.18\nArchitecture: all\nMaintainer: nobody\nDescription: empty\n"
        (control / "control").write_text(fields)
        subprocess.run(["dpkg-deb", "--build", tree, directory / OVERLAYBD], check=True, capture_output=True)
    assets = [{"name": OVERLAYBD, "digest": f"sha256:{_sha256(directory / OVERLAYBD)}"}, {"name": "other.deb"}]
    (directory / "release.json").write_text(json.dumps({"assets": assets}))
