"""`ramet doctor`: what this machine has, what it lacks, and how to mend it."""

import asyncio
import os
import platform
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal, NamedTuple

from hostagent import host, programs
from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.engines import accelerator, qemu
from hostagent.guest.kernel import guestd_path
from hostagent.network.base import NoNetwork
from hostagent.network.choice import open_network
from hostagent.templates import base, debian
from ramet.cli.process import prepare_process
from ramet.config import Settings
from ramet.errors import RametError
from ramet.files import MIB

OLDEST_QEMU = (7, 2)
WANTED_DISK_MB = 4096
WANTED_MEMORY_MB = 1536


class Finding(NamedTuple):
    grade: Literal["ok", "limited", "missing"]
    subject: str
    text: str


def _install(*packages: str) -> str:
    return f"Run: sudo apt-get install {' '.join(packages)}"


def _programs() -> Finding:
    absent = [name for name in programs.PACKAGES if not shutil.which(name, path=programs.search_path())]
    if absent:
        return Finding(
            "missing", "Programs", f"{', '.join(absent)}. {_install(*(programs.PACKAGES[n] for n in absent))}"
        )
    return Finding("ok", "Programs", ", ".join(programs.PACKAGES))


async def _qemu() -> Finding:
    version = await qemu.installed_version()
    if tuple(map(int, version.split("."))) < OLDEST_QEMU:
        return Finding("missing", "QEMU", f"{version} is older than 7.2. Use Debian 12, Ubuntu 24.04 or later.")
    return Finding("ok", "QEMU", version)


def _snapshots() -> Finding:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > (2 if os.geteuid() == 0 else 1):
        return Finding(
            "missing", "Snapshots", "Yama forbids reading a VM's memory. Run: sudo sysctl kernel.yama.ptrace_scope=1"
        )
    release = platform.release()
    if [int(part) for part in release.replace("-", ".").split(".")[:2] if part.isdigit()] < [6, 7]:
        return Finding(
            "limited", "Snapshots", f"on Linux {release} a fork's pause grows with the VM's size. 6.7 mends that."
        )
    return Finding("ok", "Snapshots", f"Linux {release}")


def _template(settings: Settings) -> Finding:
    if base.cached(settings, Qcow2Disks()).directory.is_dir():
        return Finding("ok", "Base template", f"built, in {settings.cache}")
    if not debian.KEYRING.is_file():
        return Finding(
            "missing", "Base template", f"its build needs Debian's keys. {_install('debian-archive-keyring')}"
        )
    return Finding("limited", "Base template", "not built yet, which takes some minutes. Run: ramet prepare")


async def _acceleration(settings: Settings) -> Finding:
    kernel = base.cached(settings, Qcow2Disks()).kernel / "vmlinuz"
    choice = await accelerator.choose(settings.accel, kernel if kernel.is_file() else None)
    if choice.accelerator == "kvm":
        return Finding("ok", "Acceleration", str(choice))
    return Finding("limited", "Acceleration", f"{choice}. Guests are slower, and emulation is no security boundary.")


async def _network(settings: Settings) -> Finding:
    network = await open_network(settings)
    await network.close()
    return Finding("limited" if isinstance(network, NoNetwork) else "ok", "Network", network.description)


def _home(settings: Settings) -> Finding:
    existing = next(path for path in (settings.home, *settings.home.parents) if os.path.exists(path))  # noqa: PTH110
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("missing", "Home", f"cannot write to {existing}. Run: export RAMET_HOME=<a directory of yours>")
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    device = existing.stat().st_dev
    if any(m[2] == f"{os.major(device)}:{os.minor(device)}" and m[m.index("-") + 1] == "tmpfs" for m in mounts):
        risk = "nothing survives a reboot, and VMs die if it fills"
        return Finding("limited", "Home", f"{settings.home} is on tmpfs, where {risk}. Set RAMET_HOME to a disk.")
    free_mb = shutil.disk_usage(existing).free // MIB
    if free_mb < WANTED_DISK_MB:
        return Finding(
            "limited", "Home", f"{settings.home} has only {free_mb} MiB free. Free space, or move RAMET_HOME."
        )
    return Finding("ok", "Home", f"{settings.home}, {free_mb // 1024} GiB free")


async def _findings(settings: Settings) -> AsyncIterator[Finding]:
    async def processor() -> Finding:
        guestd_path()
        return Finding("ok", "Processor", f"{os.cpu_count()} x {host.cpu_model()}")

    available_mb = host.memory_mb("MemAvailable")
    yield Finding("ok" if available_mb >= WANTED_MEMORY_MB else "limited", "Memory", f"{available_mb} MiB available")
    for finding in (_home(settings), _programs(), _snapshots(), _template(settings)):
        yield finding
    checks = {
        "Processor": processor(),
        "QEMU": _qemu(),
        "Acceleration": _acceleration(settings),
        "Network": _network(settings),
    }
    for subject, check in checks.items():
        try:
            yield await check
        except RametError as error:
            yield Finding("missing", subject, str(error))


def examine(settings: Settings) -> bool:
    """Returns whether `ramet up` can work."""

    async def report() -> bool:
        grades = []
        async for finding in _findings(settings):
            print(f"{finding.grade:<9}{finding.subject:<15}{finding.text}")
            grades.append(finding.grade)
        return "missing" not in grades

    prepare_process(settings)
    able = asyncio.run(report())
    print("\nRamet can run here." if able else "\nRamet cannot run here until what is missing is mended.")
    return able
