"""Builds a Debian server's disk into the cache. The host only downloads and extracts; a VM installs."""

import asyncio
import fcntl
import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.programs import run
from hostagent.templates import base, debian
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.progress import step
from tests.testbed import qemu

SUITES = ("bookworm", "trixie")
# About what a cloud's minimal image has. Anything more is for the playbook to install.
BARE = (
    *("apt", "dbus", "iproute2", "kmod", "netbase", "openssh-server", "procps"),
    *("python3", "rsync", "sudo", "systemd", "systemd-sysv", "udev", "e2fsprogs", "mount"),
)
MODULES = "usr/lib/modules"
DISK_BYTES = 24 << 30
INSTALL_SCRIPT = Path(__file__).with_name("install.sh")
INSTALLED = "testbed: installed"
INSTALL_TIMEOUT_S = 3600


def cache() -> Path:
    directory = Settings().cache / "testbed"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


@dataclass(frozen=True)
class Image:
    directory: Path

    @property
    def kernel(self) -> Path:
        return self.directory / "vmlinuz"

    @property
    def disk(self) -> Path:
        return self.directory / "disk.raw"

    @property
    def login_key(self) -> Path:
        return self.directory / "login-key"

    @property
    def host_key(self) -> Path:
        return self.directory / "host-key"


def ensure_built(suite: str, extra_packages: Sequence[str] = (), *, on_template: bool = False) -> Image:
    """Building on Ramet's base template takes a fraction of the time, and gives a server that is far from bare."""
    packages = sorted({*BARE, *extra_packages})
    digest = hashlib.sha256(repr((packages, INSTALL_SCRIPT.read_bytes(), on_template)).encode()).hexdigest()[:12]
    image = Image(cache() / f"{suite}-{digest}")
    with image.directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.directory.is_dir():
            work = image.directory.with_suffix(".building")
            shutil.rmtree(work, ignore_errors=True)
            try:
                asyncio.run(_build(work, suite, packages, on_template)).directory.rename(image.directory)
            finally:
                shutil.rmtree(work, ignore_errors=True)
    return image


async def _build(work: Path, suite: str, packages: Sequence[str], on_template: bool) -> Image:
    image, additions = Image(work / "image"), work / "additions"
    image.directory.mkdir(parents=True)
    debian.make_root(additions)
    template = await base.ensure_built(Settings(), Qcow2Disks()) if on_template else None
    with step(f"Testbed image 1/2: downloading and unpacking Debian {suite}"):
        archive = _archive(work / "apt", suite)
        await archive.update()
        if template:
            await _start_from_template(template.layer, image.disk, work / "apt/status")
        else:
            await _start_from_essentials(archive, suite, work / "root", image.disk, additions)
        for package in await archive.download(*([] if template else _essentials(suite)), *packages):
            await debian.add_package(package, additions, extract=False)
        await _add_kernel(await archive.download_kernel(), work / "linux", additions, image)
        await _add_keys(additions, image)
        await run("tar", "--create", "--file", work / "additions.tar", "-C", additions, "debs", "keys", MODULES)
        for file in (work / "additions.tar", INSTALL_SCRIPT):
            await run("debugfs", "-w", "-R", f'write "{file}" {file.name}', image.disk)
    with step(f"Testbed image 2/2: installing {len(list(additions.glob('debs/*')))} packages in a VM"):
        await _install(image, suite, work / "console")
    return image


def _essentials(suite: str) -> list[str]:
    # Naming usr-is-merged keeps apt from choosing usrmerge, and mawk from choosing among the awks.
    return ["?essential", "mawk", *(["usr-is-merged"] if suite == "bookworm" else [])]


async def _start_from_essentials(archive: debian.Archive, suite: str, root: Path, disk: Path, additions: Path) -> None:
    debian.make_root(root)
    for package in await archive.download(*_essentials(suite)):
        await debian.add_package(package, root, extract=True)
    (root / "debs").replace(additions / "debs")
    with disk.open("wb") as file:
        file.truncate(DISK_BYTES)
    await run("mkfs.ext4", "-q", "-E", "lazy_itable_init=1,lazy_journal_init=1", "-d", root, disk)


async def _start_from_template(layer: Path, disk: Path, apt_status: Path) -> None:
    await run("qemu-img", "convert", "-f", "qcow2", "-O", "raw", layer, disk)
    # The template was captured while mounted, and a journal replayed later would undo what debugfs writes.
    await run("e2fsck", "-p", "-E", "journal_only", disk)
    # From this, apt knows what not to download.
    await run("debugfs", "-R", f'dump /var/lib/dpkg/status "{apt_status}"', disk)


def _archive(directory: Path, suite: str) -> debian.Archive:
    archive = debian.Archive(directory, Settings().debian_mirror.rstrip("/"))
    sources = directory / "etc/apt/sources.list"
    sources.write_text(sources.read_text().replace(f" {debian.SUITE}", f" {suite}"))
    return archive


async def _add_kernel(package: Path, scratch: Path, root: Path, image: Image) -> None:
    """Its files only: installing the package would spend minutes on an initramfs that nothing loads."""
    await run("dpkg-deb", "--extract", package, scratch)
    (kernel,) = scratch.glob("boot/vmlinuz-*")
    shutil.copyfile(kernel, image.kernel)
    (modules,) = [*scratch.glob("lib/modules"), *scratch.glob("usr/lib/modules")]
    modules.rename(root / MODULES)


async def _add_keys(root: Path, image: Image) -> None:
    (root / "keys").mkdir()
    for key in (image.login_key, image.host_key):
        await run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "testbed", "-f", key)
    for path in (image.login_key.with_suffix(".pub"), image.host_key, image.host_key.with_suffix(".pub")):
        shutil.copy(path, root / "keys")


async def _install(image: Image, suite: str, console: Path) -> None:
    # The script is init, so its end is a panic, and with -no-reboot the end of QEMU.
    arguments = f"panic=-1 init=/bin/bash -- /install.sh {suite}"
    command = qemu.command(image.kernel, image.disk, console, cpus=1, memory_mb=2048, arguments=arguments)
    await asyncio.wait_for(run(*command, "-no-reboot"), INSTALL_TIMEOUT_S)
    output = console.read_text(errors="replace")
    if INSTALLED not in output:
        last_lines = output.partition("Kernel panic")[0].splitlines()[-30:]
        raise SetupError("Installing the testbed's packages failed:\n" + "\n".join(last_lines))
