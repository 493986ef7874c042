"""Compiles the guest kernel from Debian's signed source package into the cache.

python -m images.kernel.build [--arch aarch64] [--check-config]
"""

import argparse
import asyncio
import fcntl
import hashlib
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hostagent.programs import Child, find, run
from hostagent.templates import debian
from ramet.config import Settings, load_settings
from ramet.errors import RametError, SetupError
from ramet.files import fsync
from ramet.progress import console, step

SOURCE_PACKAGE = "linux-source-6.12"
FRAGMENTS = Path(__file__).parent
# Without these every build would differ, and name the machine that made it.
_REPRODUCIBLE = {
    "KBUILD_BUILD_USER": "ramet",
    "KBUILD_BUILD_HOST": "ramet",
    "KBUILD_BUILD_VERSION": "1",
    "KBUILD_BUILD_TIMESTAMP": "1970-01-01",
}


@dataclass(frozen=True)
class Target:
    arch: str
    kbuild_arch: str
    image: str
    """What QEMU boots, relative to the build directory."""

    @property
    def tool_prefix(self) -> str:
        return "" if self.arch == platform.machine() else f"{self.arch}-linux-gnu-"


TARGETS = {
    "x86_64": Target("x86_64", "x86_64", "arch/x86/boot/bzImage"),
    "aarch64": Target("aarch64", "arm64", "arch/arm64/boot/Image"),
}


def parse_options(config: str) -> dict[str, str]:
    return dict(re.findall(r"^(CONFIG_\w+)=(.*)$", config, re.MULTILINE))


def wanted_options(target: Target) -> dict[str, str]:
    return parse_options("\n".join((FRAGMENTS / f"{name}.config").read_text() for name in ("common", target.arch)))


def check_options(wanted: dict[str, str], resolved: dict[str, str]) -> None:
    """Kconfig drops an option whose dependencies are unmet, and says nothing."""
    if unmet := [f"{name}={value}" for name, value in wanted.items() if resolved.get(name, "n") != value]:
        raise SetupError(
            f"These kernel options did not take effect: {', '.join(unmet)}. "
            f"Add what they depend on to the fragments in {FRAGMENTS}, or remove them."
        )


@contextmanager
def _work_directory(settings: Settings) -> Iterator[Path]:
    """Sources and objects stay, so that a changed option or a build that was cut off costs only what is left."""
    work = settings.cache / "kernel-work"
    work.mkdir(parents=True, exist_ok=True)
    with (settings.cache / "kernel.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with step("Waiting for another build of the kernel"):
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield work


async def _fetch_source(settings: Settings, work: Path) -> Path:
    with step(f"Kernel: fetching Debian's {SOURCE_PACKAGE}"), tempfile.TemporaryDirectory(dir=work) as name:
        scratch = Path(name)
        archive = debian.Archive(scratch / "apt", settings.debian_mirror.rstrip("/"))
        await archive.update()
        package = next(path for path in await archive.download(SOURCE_PACKAGE) if SOURCE_PACKAGE in path.name)
        source = work / re.sub(r"[^\w.-]", ".", package.name.split("_")[1]) / "source"
        for other in set(work.iterdir()) - {scratch, source.parent}:
            shutil.rmtree(other)
        if not source.is_dir():
            await run("dpkg-deb", "--extract", package, scratch / "package")
            await run("tar", "--extract", "-f", scratch / f"package/usr/src/{SOURCE_PACKAGE}.tar.xz", "-C", scratch)
            source.parent.mkdir(exist_ok=True)
            (scratch / SOURCE_PACKAGE).rename(source)
    return source


async def _make(source: Path, target: Target, *arguments: str, show: Callable[[str], None]) -> None:
    variables = [f"O={source.parent / target.arch}", f"ARCH={target.kbuild_arch}"]
    variables += [f"CROSS_COMPILE={target.tool_prefix}"] if target.tool_prefix else []
    make = Child(["make", "-C", source, f"-j{len(os.sched_getaffinity(0))}", *variables, *arguments], env=_REPRODUCIBLE)
    try:
        while not (await asyncio.wait([make.exited], timeout=1))[0]:
            show(make.output.rstrip().rpartition("\n")[2].strip())
    finally:
        await make.kill()
    if make.exited.result() != 0:
        raise RametError(f"The kernel's build failed:\n{make.output[-3000:]}")


async def _configure(source: Path, target: Target) -> Path:
    """Returns the build directory."""
    find(f"{target.tool_prefix}gcc", f"gcc-{target.tool_prefix}".rstrip("-").replace("_", "-"))
    objects, wanted = source.parent / target.arch, wanted_options(target)
    objects.mkdir(exist_ok=True)
    (objects / "wanted.config").write_text("".join(f"{name}={value}\n" for name, value in wanted.items()))
    with step(f"Kernel: configuring for {target.arch}") as show:
        await _make(source, target, f"KCONFIG_ALLCONFIG={objects / 'wanted.config'}", "allnoconfig", show=show)
        check_options(wanted, parse_options((objects / ".config").read_text()))
    return objects


async def check_config(settings: Settings, target: Target) -> None:
    with _work_directory(settings) as work:
        await _configure(await _fetch_source(settings, work), target)


def cached(settings: Settings, target: Target) -> Path:
    """Changes with whatever the kernel is made from, except for Debian's own updates."""
    inputs = (sorted(wanted_options(target).items()), SOURCE_PACKAGE, debian.SUITE, settings.debian_mirror)
    return settings.cache / f"kernel-{target.arch}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"


async def ensure_built(settings: Settings, target: Target) -> Path:
    """Returns a directory that `BootFiles.assemble` reads."""
    result = cached(settings, target)
    with _work_directory(settings) as work:
        if result.is_dir():
            return result
        source = await _fetch_source(settings, work)
        objects = await _configure(source, target)
        with step("Kernel: compiling") as show:
            await _make(source, target, Path(target.image).name, show=show)
        built = Path(tempfile.mkdtemp(dir=work))
        shutil.copyfile(objects / target.image, built / "vmlinuz")
        shutil.copyfile(objects / "include/config/kernel.release", built / "release")
        if target.arch == "x86_64":
            await run(f"{target.tool_prefix}strip", "-o", built / "vmlinux", objects / "vmlinux")
        else:
            shutil.copyfile(objects / target.image, built / "vmlinux")
        for path in built.iterdir():
            fsync(path)
        return built.rename(result)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile the guest kernel, and print the directory that holds it.")
    parser.add_argument("--arch", choices=TARGETS, default=platform.machine())
    parser.add_argument("--check-config", action="store_true", help="only check that every option takes effect")
    arguments = parser.parse_args()
    try:
        if arguments.check_config:
            asyncio.run(check_config(load_settings(), TARGETS[arguments.arch]))
        else:
            print(asyncio.run(ensure_built(load_settings(), TARGETS[arguments.arch])))
    except RametError as error:
        console.print(f"Error: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
