"""Provides the `base` template: from RAMET_IMAGES, or else built into the cache from Debian and its cloud kernel.

The host only downloads and extracts. Packages are installed inside a VM, so the build needs no root and no Docker.
"""

import asyncio
import fcntl
import hashlib
import platform
import shutil
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hostagent.bare import BareHost
from hostagent.disks.base import Disks
from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.engines import accelerator
from hostagent.engines.qemu import QemuEngine
from hostagent.guest import startup
from hostagent.guest.client import Command, Exit
from hostagent.guest.kernel import ASSETS, BootFiles
from hostagent.programs import run
from hostagent.snapshots.manifest import DEFAULT_PATH, Workload
from hostagent.templates import debian, prebuilt
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.files import MIB, fsync
from ramet.ids import new_id
from ramet.progress import step
from ramet.wire import Resources

RESOURCES = Resources(cpu_count=1, memory_mb=512, disk_mb=8192)
WORKLOAD = Workload(
    warm_command="bash -l -c 'ls; python3 -c pass; sudo true'", rehearsal=("/bin/bash", "-l", "-c", "/bin/true")
)
_BUILDER = RESOURCES.model_copy(update={"memory_mb": 1024})
_INSTALL_TIMEOUT_MS = 3600_000


@dataclass(frozen=True)
class BaseImage:
    directory: Path
    layer_name: str = "disk"

    @property
    def kernel(self) -> Path:
        return self.directory / "kernel"

    @property
    def layer(self) -> Path:
        return self.directory / self.layer_name


@dataclass(frozen=True)
class Target:
    """The architecture to build for."""

    arch: str
    guestd: Path | None = None
    """Runs the installation, and is not left on the disk. This machine's own, unless named."""


_NATIVE = Target("x86_64")


def recipe_digest(settings: Settings, disks: Disks) -> str:
    """Changes with whatever the image is made from, except for Debian's own updates."""
    if settings.images:
        return prebuilt.digest(settings.images, disks.format)[:12]
    files = [path.read_bytes() for path in sorted((ASSETS / "base").iterdir())]
    inputs = (files, debian.SUITE, debian.MODULES, settings.debian_mirror, RESOURCES, disks.format)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]


def cached(settings: Settings, disks: Disks, target: Target = _NATIVE) -> BaseImage:
    """Where the image is once it is built."""
    if settings.images:
        return BaseImage(settings.images, prebuilt.layer_name(disks.format))
    prefix = "base" if target.arch == _NATIVE.arch else f"base-{target.arch}"
    return BaseImage(settings.cache / f"{prefix}-{recipe_digest(settings, disks)}")


async def ensure_built(settings: Settings, disks: Disks, target: Target = _NATIVE) -> BaseImage:
    image = cached(settings, disks, target)
    if settings.images:
        await asyncio.to_thread(prebuilt.verify, settings.images, disks.format)
        return image
    if image.directory.is_dir():
        return image
    if platform.machine() != "x86_64":
        raise SetupError(f"The base template can only be built on x86_64, not {platform.machine()}. Set RAMET_IMAGES.")
    # Packages are installed once, under QEMU. Any other format is converted from the result.
    original = None if disks.format == Qcow2Disks.format else await ensure_built(settings, Qcow2Disks(), target)
    settings.cache.mkdir(parents=True, exist_ok=True)
    with (settings.cache / "build.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with step("Waiting for another Ramet that is building the base template"):
                await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        if not image.directory.is_dir():
            for abandoned in settings.cache.glob("building-*"):
                shutil.rmtree(abandoned)
            work = settings.cache / new_id("building-")
            try:
                built = await (_convert(work, original, disks) if original else _build(work, settings, disks, target))
                for path in built.directory.rglob("*"):
                    fsync(path)
                built.directory.rename(image.directory)
            finally:
                shutil.rmtree(work, ignore_errors=True)
    return image


async def _convert(work: Path, original: BaseImage, disks: Disks) -> BaseImage:
    built = BaseImage(work / "image")
    with step(f"Base template: converting its disk to {disks.format}"):
        shutil.copytree(original.kernel, built.kernel)
        await run("qemu-img", "convert", "-f", "qcow2", "-O", "raw", original.layer, work / "raw")
        await disks.import_raw(work / "raw", built.layer)
    return built


async def _build(work: Path, settings: Settings, disks: Disks, target: Target) -> BaseImage:
    built, root, mirror = BaseImage(work / "image"), work / "root", settings.debian_mirror.rstrip("/")
    lines = (ASSETS / "base/packages.txt").read_text().splitlines()
    with step(f"Base template 1/4: downloading Debian {debian.SUITE} for {target.arch}"):
        archive = debian.Archive(work / "apt", mirror, target.arch)
        await archive.update()
        # Naming usr-is-merged keeps apt from choosing usrmerge, and mawk from choosing among the awks.
        essential = await archive.download("?essential", "usr-is-merged", "mawk")
        others = await archive.download("?essential", *(line for line in lines if not line.startswith("#")))
        kernel = await archive.download_kernel()
    with step("Base template 2/4: unpacking") as show:
        await debian.extract_kernel(kernel, work / "linux", built.kernel)
        debian.make_root(root)
        for package in [*essential, *others]:
            show(package.name)
            await debian.add_package(package, root, extract=package in essential)
        with (work / "raw").open("wb") as raw:
            raw.truncate(RESOURCES.disk_mb * MIB)
        features = [
            "-m",
            "0",
            "-b",
            "4096",
            "-L",
            "root",
            "-E",
            "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0",
        ]
        await run("mkfs.ext4", "-q", *features, "-d", root, work / "raw")
        await disks.import_raw(work / "raw", work / "unpacked")
        shutil.rmtree(root)
        (work / "raw").unlink()
    choice = await accelerator.choose(
        settings.accel if target.arch == _NATIVE.arch else "tcg", built.kernel / "vmlinuz"
    )
    with step(f"Base template 3/4: installing {len(essential) + len(others)} packages in a VM") as show:
        engine = await QemuEngine.open(choice.accelerator, work / "engine", arch=target.arch)
        boot_files = BootFiles.assemble(built.kernel, work / "initramfs", target.guestd)
        installed = await _install(BareHost(engine, disks, work), boot_files, mirror, show)
    with step("Base template 4/4: compacting its disk"):
        await disks.squash([work / "unpacked", installed], 0, built.layer, RESOURCES.disk_mb)
    return built


async def _install(host: BareHost, boot_files: BootFiles, mirror: str, show: Callable[[str], None]) -> Path:
    script = (ASSETS / "base/install.sh").read_text()
    arguments = ["/bin/bash", "-c", script, "install.sh", mirror]
    command = Command(arguments, "root", {"PATH": DEFAULT_PATH}, cwd="/", timeout_ms=_INSTALL_TIMEOUT_MS)
    recent = deque[str](maxlen=30)
    async with host.launch(_BUILDER, [host.scratch / "unpacked"], boot_files) as bare:
        await bare.vm.resume()
        await startup.after_boot(bare.vm, bare.guest, "localhost")
        with bare.guest.spawn(command) as output:
            async for chunk in output.chunks():
                recent.extend(line for line in chunk.decode(errors="replace").splitlines() if line.strip())
                show(recent[-1] if recent else "")
            if Exit.decode(await output.result()).code != 0:
                raise SetupError("Installing the base template's packages failed:\n" + "\n".join(recent))
        await bare.disk.stage(host.scratch / "unused")
        await bare.vm.pause()
        await bare.disk.seal()
        return bare.upper
