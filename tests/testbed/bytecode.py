"""Compiles a dist's wheels here, onto a disk from which compiled.py serves a testbed VM."""

import marshal
import subprocess
import warnings
import zipfile
from contextlib import suppress
from importlib.util import source_hash
from pathlib import Path

from hostagent.programs import find
from tests.testbed.image import cache
from tests.testbed.machine import Machine


def compile_wheels(dist: Path) -> None:
    (directory := cache() / "bytecode").mkdir(exist_ok=True)
    directory.chmod(0o755)
    for wheel in dist.glob("x86_64/wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive, warnings.catch_warnings(action="ignore"):
            for name in (name for name in archive.namelist() if name.endswith(".py")):
                source = archive.read(name)
                if not (path := directory / source_hash(source).hex()).exists():
                    with suppress(SyntaxError):
                        (directory / "partial").write_bytes(marshal.dumps(compile(source, name, "exec")))
                        (directory / "partial").chmod(0o644)
                        (directory / "partial").rename(path)


def make_disk(machine: Machine) -> Path:
    (disk := machine.directory / "bytecode.raw").unlink(missing_ok=True)
    command = [find("mkfs.ext4"), "-q", "-N", "100000", "-d", cache() / "bytecode", disk, "1G"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return disk


def mount(machine: Machine) -> None:
    machine.copy_in([Path(__file__).with_name("compiled.py")], "/srv/")
    machine.run(
        "if grep -q /srv/bytecode /etc/fstab; then exit; fi\n"
        "mkdir -p /srv/bytecode; echo '/dev/disk/by-id/virtio-bytecode /srv/bytecode ext4 ro 0 0' >>/etc/fstab\n"
        "mount /srv/bytecode; cat /srv/compiled.py >/etc/python3.*/sitecustomize.py; python3 -c pass"
    )
