"""Ramet's wheel, and wheels of its locked run-time dependencies for every Python that a host may have."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ramet.errors import SetupError
from ramet.progress import step

CHECKOUT = Path(__file__).parents[1]
PYTHONS = ("3.11", "3.12", "3.13")
# That of Debian 12, the oldest host.
GLIBC_MINOR = 36
_SOURCES = ("ramet", "controlplane", "hostagent", "images", "pyproject.toml", "README.md", "LICENSE")


def _pip(*arguments: str | Path) -> None:
    done = subprocess.run([sys.executable, "-m", "pip", "-q", *arguments], capture_output=True, text=True)
    if done.returncode != 0:
        raise SetupError(f"pip {arguments[0]} failed:\n{(done.stdout + done.stderr)[-3000:]}")


def locked_dependencies(python: str, arch: str) -> list[str]:
    """pip judges markers by the Python that it runs on, whichever it downloads for. So the choosing is done here."""
    host = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": arch}

    def applies(requirement: Requirement, extra: str = "") -> bool:
        return requirement.marker is None or requirement.marker.evaluate(host | {"extra": extra})

    lock = map(Requirement, (CHECKOUT / "requirements.lock").read_text().splitlines())
    pins = {canonicalize_name(pin.name): f"{pin.name}{pin.specifier}" for pin in lock if applies(pin)}
    direct = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    pending, seen = list(filter(applies, map(Requirement, direct))), set[tuple[str, str]]()
    chosen = set[str]()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name not in pins:
            raise SetupError(f"requirements.lock lacks {name}. Run: make lock")
        chosen.add(pins[name])
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [need for need in map(Requirement, metadata.requires(name) or ()) if applies(need, extra)]
    return sorted(chosen)


def dependencies(cache: Path, arch: str) -> Path:
    """Returns a directory of the cache that holds them."""
    wanted = {python: locked_dependencies(python, arch) for python in PYTHONS}
    result = cache / f"wheels-{arch}-{hashlib.sha256(repr((wanted, GLIBC_MINOR)).encode()).hexdigest()[:12]}"
    if result.is_dir():
        return result
    platforms = [f"manylinux2014_{arch}", *(f"manylinux_2_{minor}_{arch}" for minor in range(5, GLIBC_MINOR + 1))]
    cache.mkdir(parents=True, exist_ok=True)
    with step("Downloading the dependencies' wheels") as show, tempfile.TemporaryDirectory(dir=cache) as scratch:
        downloads = Path(scratch, "wheels")
        for python, pins in wanted.items():
            show(f"Python {python}")
            target = [f"--python-version={python}", *(f"--platform={name}" for name in platforms)]
            _pip("download", "--no-deps", "--only-binary=:all:", *target, "--dest", downloads, *pins)
        return downloads.rename(result)


def build_ramet(destination: Path) -> None:
    """From a copy, since the build replaces the guest daemon that a Ramet run from this checkout is using."""
    with step("Building Ramet's wheel"), tempfile.TemporaryDirectory() as copy:
        for name in _SOURCES:
            if (CHECKOUT / name).is_dir():
                leave_out = shutil.ignore_patterns("__pycache__", "_assets")
                shutil.copytree(CHECKOUT / name, Path(copy, name), ignore=leave_out)
            else:
                shutil.copyfile(CHECKOUT / name, Path(copy, name))
        _pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", destination, copy)


def extract_guestd(directory: Path, arch: str, destination: Path) -> Path:
    """From the wheel that `build_ramet` left in `directory`. A checkout has only this machine's guestd."""
    (wheel,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return Path(archive.extract(f"hostagent/_assets/guestd-{arch}", destination))
