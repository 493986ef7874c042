"""Lets a testbed VM run this work tree: its source in /srv/ramet, and this Python's packages in /opt/venv."""

import compileall
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hostagent.programs import find
from tests.testbed.machine import Machine

REPOSITORY = Path(__file__).parents[2]
SOURCE = "/srv/ramet"
VENV = "/opt/venv"
# What Ramet needs of a host, for a VM that no playbook sets up.
PACKAGES = (
    *("nftables", "xfsprogs", "qemu-system-x86", "qemu-utils", "slirp4netns"),
    *("ca-certificates", "curl", "strace", "python3-venv"),
)
_SYNCED = ("ramet", "controlplane", "hostagent", "tests", "examples", "images", "docs", "pyproject.toml")
_UNUSED_IN_A_VM = re.compile(r"ansible|ziglang|mypy|ruff|black|pip\b|(pytest_)?testinfra|.*\.pth$")
_SCRIPTS = {"ramet": "from ramet.cli.main import run", "pytest": "from pytest import main as run"}


def make_python_disk(machine: Machine) -> Path:
    """A disk costs seconds where copying over emulated SSH costs minutes. It suits a VM with this Python's version."""
    disk = machine.directory / "python.raw"
    with tempfile.TemporaryDirectory(dir=machine.directory) as scratch:
        venv = Path(scratch)
        packages = venv / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        packages.mkdir(parents=True)
        wanted = [
            path for path in Path(sysconfig.get_path("purelib")).iterdir() if not _UNUSED_IN_A_VM.match(path.name)
        ]
        subprocess.run(["cp", "--archive", *wanted, packages], check=True)
        (packages / "ramet.pth").write_text(f"{SOURCE}\n")
        (venv / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
        (venv / "bin").mkdir()
        (venv / "bin/python").symlink_to("/usr/bin/python3")
        for name, line in _SCRIPTS.items():
            (venv / "bin" / name).write_text(f"#!{VENV}/bin/python\n{line}\nraise SystemExit(run())\n")
            (venv / "bin" / name).chmod(0o755)
        venv.chmod(0o755)
        subprocess.run([find("mkfs.ext4"), "-q", "-d", venv, disk, "2G"], check=True, stdout=subprocess.DEVNULL)
    return disk


def mount_python_disk(machine: Machine) -> None:
    _mount(machine, "python", VENV, "ext4 noinit_itable")


def prepare_by_hand(machine: Machine) -> None:
    """Stands in for onboarding: an XFS volume at /data, and the modules for KVM and overlaybd."""
    machine.run("mkfs.xfs -q -m reflink=1 /dev/disk/by-id/virtio-data")
    _mount(machine, "data", "/data", "xfs prjquota")
    machine.run(
        "printf '%s\\n' kvm_amd tun target_core_user tcm_loop >/etc/modules-load.d/workbench.conf\n"
        "systemctl restart systemd-modules-load"
    )


def _mount(machine: Machine, serial: str, path: str, type_and_options: str) -> None:
    line = f"/dev/disk/by-id/virtio-{serial} {path} {type_and_options} 0 0"
    machine.run(f"mkdir -p {path}; echo '{line}' >>/etc/fstab; systemctl daemon-reload; mount {path}")


def sync(machine: Machine) -> None:
    # Compiling here is many times faster than compiling there. pytest's own bytecode holds this machine's paths.
    for package in ("ramet", "controlplane", "hostagent"):
        compileall.compile_dir(REPOSITORY / package, quiet=2)
    machine.copy_in([REPOSITORY / name for name in _SYNCED], f"{SOURCE}/", "--delete", "--exclude=*-pytest-*.pyc")


def in_source_tree(command: str) -> str:
    """On an onboarded VM, the command also gets the host agent's settings, and temporary files on its volume."""
    return (
        f"cd {SOURCE} 2>/dev/null; export PATH={VENV}/bin:$PATH; if test -e /etc/ramet/hostagent.env; then "
        "set -a; . /etc/ramet/hostagent.env; RAMET_TEST_ON_HOST=1; PYTEST_DEBUG_TEMPROOT=/var/lib/ramet; set +a; "
        f"fi; {command}"
    )
