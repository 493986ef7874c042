"""`ramet doctor`: what this machine has, what it lacks, and how to mend it."""

import asyncio
import os
import platform
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from hostagent import host, parts, programs
from hostagent.allowance import Allowance
from hostagent.disks import quota, tcmu
from hostagent.disks.base import Disks
from hostagent.disks.overlaybd_api import Daemon
from hostagent.engines import accelerator, qemu, qemu_command
from hostagent.engines.firecracker.engine import FirecrackerEngine
from hostagent.guest.kernel import guestd_path
from hostagent.network.base import NoNetwork
from hostagent.network.choice import open_network
from hostagent.snapshots import endpoint
from hostagent.templates import base, debian
from ramet.cli.doctor_cluster import cluster_checks, is_only_control_plane
from ramet.cli.findings import Check, Finding, run_checks
from ramet.cli.process import prepare_process
from ramet.config import Settings
from ramet.files import MIB

OLDEST_QEMU = (7, 2)
WANTED_DISK_MB = 4096
WANTED_MEMORY_MB = 1536
BUILD_PROGRAMS = ("mkfs.ext4", "apt-get", "dpkg-deb", "tar")


def _install(*packages: str) -> str:
    return f"Run: sudo apt-get install {' '.join(packages)}"


def _programs(settings: Settings) -> Finding:
    unneeded = set(BUILD_PROGRAMS)
    unneeded |= set() if settings.engine == "qemu" else {qemu_command.PROGRAM}
    unneeded |= set() if settings.disks == "qcow2" else {"qemu-img"}
    # Without prebuilt images, the template is built under QEMU whatever then runs it.
    needed = [name for name in programs.PACKAGES if not (settings.images and name in unneeded)]
    if absent := [name for name in needed if not shutil.which(name, path=programs.search_path())]:
        return Finding(
            "missing", "Programs", f"{', '.join(absent)}. {_install(*(programs.PACKAGES[n] for n in absent))}"
        )
    return Finding("ok", "Programs", ", ".join(needed))


async def _qemu(_: Settings) -> Finding:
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


def _disks(settings: Settings) -> Disks:
    return parts.open_disks(settings, settings.home / "host/disks")


async def _template(settings: Settings) -> Finding:
    image = base.cached(settings, _disks(settings))
    if settings.images:
        await base.ensure_built(settings, _disks(settings))
    if settings.engine == "firecracker" and not (image.kernel / "vmlinux").is_file():
        cure = "Set RAMET_IMAGES to the images of `make dist`, made without KERNEL=debian."
        return Finding("missing", "Base template", f"Firecracker needs Ramet's own guest kernel. {cure}")
    if image.directory.is_dir():
        return Finding("ok", "Base template", f"built, in {settings.images or settings.cache}")
    if not debian.KEYRING.is_file():
        return Finding(
            "missing", "Base template", f"its build needs Debian's keys. {_install('debian-archive-keyring')}"
        )
    return Finding("limited", "Base template", "not built yet, which takes some minutes. Run: ramet prepare")


async def _acceleration(settings: Settings) -> Finding:
    kernel = base.cached(settings, _disks(settings)).kernel / "vmlinuz"
    choice = await accelerator.choose(settings.accel, kernel if kernel.is_file() else None)
    if choice.accelerator == "kvm":
        return Finding("ok", "Acceleration", str(choice))
    return Finding("limited", "Acceleration", f"{choice}. Guests are slower, and emulation is no security boundary.")


async def _firecracker(settings: Settings) -> Finding:
    parts.check_combination(settings)
    # In a directory of its own, so that the jails of a running agent are left alone.
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=_nearest(settings.home)) as directory:
        return Finding("ok", "Firecracker", (await FirecrackerEngine.open(settings, Path(directory))).description)


async def _overlaybd(settings: Settings) -> Finding:
    Daemon(settings.overlaybd_port).require()
    tcmu.require_kernel_support()
    if not quota.is_enforced(_nearest(settings.home)):
        cure = "Put RAMET_HOME on XFS, mounted with prjquota."
        return Finding("limited", "overlaybd", f"only the running agent bounds what a sandbox writes. {cure}")
    return Finding("ok", "overlaybd", f"answers on port {settings.overlaybd_port}, with quotas")


async def _layer_endpoint(settings: Settings) -> Finding:
    try:
        socket.create_connection((endpoint.HOST, settings.layers_port), timeout=5).close()
    except OSError:
        risk = "so a snapshot whose layers are only in the store cannot start"
        return Finding("limited", "Layers", f"nothing is on port {settings.layers_port}, {risk}. Run: ramet layers")
    return Finding("ok", "Layers", f"served on port {settings.layers_port}")


async def _network(settings: Settings) -> Finding:
    network = await open_network(settings)
    await network.close()
    return Finding("limited" if isinstance(network, NoNetwork) else "ok", "Network", network.description)


def _nearest(directory: Path) -> Path:
    """Itself, or else the closest ancestor that exists."""
    return next(path for path in (directory, *directory.parents) if os.path.exists(path))  # noqa: PTH110


def _home(settings: Settings) -> Finding:
    existing = _nearest(settings.home)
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


async def _of_a_host(settings: Settings) -> AsyncIterator[Finding]:
    async def processor(_: Settings) -> Finding:
        guestd_path()
        return Finding("ok", "Processor", f"{os.cpu_count()} x {host.cpu_model()}")

    available_mb = Allowance.of_vms(settings).available_mb()
    yield Finding("ok" if available_mb >= WANTED_MEMORY_MB else "limited", "Memory", f"{available_mb} MiB available")
    yield _home(settings)
    yield _programs(settings)
    checks: dict[str, Check] = {"Processor": processor, "Base template": _template}
    if settings.engine == "qemu":
        yield _snapshots()
        checks |= {"QEMU": _qemu, "Acceleration": _acceleration}
    else:
        checks["Firecracker"] = _firecracker
    if settings.disks == "overlaybd":
        checks["overlaybd"] = _overlaybd
    if settings.disks == "overlaybd" or settings.shares_store:
        checks["Layers"] = _layer_endpoint
    async for finding in run_checks((checks | {"Network": _network}).items(), settings):
        yield finding


async def _findings(settings: Settings) -> AsyncIterator[Finding]:
    if is_only_control_plane(settings):
        yield _home(settings)
    else:
        async for finding in _of_a_host(settings):
            yield finding
    async for finding in run_checks(cluster_checks(settings), settings):
        yield finding


def examine(settings: Settings) -> bool:
    """Returns whether Ramet can work as it is configured."""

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
