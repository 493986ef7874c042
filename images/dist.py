"""`make dist`: writes everything that onboarding installs on a host into dist/<arch>."""

import argparse
import asyncio
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hostagent.disks.overlaybd import OverlaybdDisks
from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.templates import base, prebuilt
from images import wheels
from images.kernel import build as kernel
from ramet.cli.process import prepare_process
from ramet.config import Settings, load_settings
from ramet.errors import RametError
from ramet.progress import console, step

SUMS = "SHA256SUMS"


def _files_in(directory: Path, prefix: str) -> dict[str, Path]:
    return {f"{prefix}/{path.relative_to(directory)}": path for path in directory.rglob("*") if path.is_file()}


async def _images(settings: Settings, target: base.Target, own_kernel: bool) -> dict[str, Path]:
    if own_kernel:
        files = _files_in(await kernel.ensure_built(settings, kernel.TARGETS[target.arch]), "kernel")
    else:
        files = _files_in((await base.ensure_built(settings, Qcow2Disks(), target)).kernel, "kernel")
    # Importing a layer needs no device, so the back end never makes its directory.
    for disks in (Qcow2Disks(), OverlaybdDisks(settings, settings.cache / "unused")):
        files[prebuilt.layer_name(disks.format)] = (await base.ensure_built(settings, disks, target)).layer
    return files


class Output:
    """A new dist/<arch>, made beside the old one so that nobody sees half of it."""

    def __init__(self, final: Path, draft: Path) -> None:
        self._final, self._draft = final, draft
        self.sums: dict[str, str] = {}
        lines = (final / SUMS).read_text().splitlines() if (final / SUMS).is_file() else []
        self._earlier_sums = {name: digest for digest, name in (line.split(maxsplit=1) for line in lines)}

    def add(self, name: str, source: Path) -> str:
        """Returns the file's digest. One that the last run copied from the same source is not read again."""
        earlier, path = self._final / name, self._draft / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in self._earlier_sums and earlier.is_file() and _identity(earlier) == _identity(source):
            os.link(earlier, path)
            self.sums[name] = self._earlier_sums[name]
        else:
            shutil.copy2(source, path)
            path.chmod(0o644)
            self.sums[name] = prebuilt.sha256_of(path)
        return self.sums[name]

    def publish(self, trash: Path) -> None:
        (self._draft / SUMS).write_text("".join(f"{self.sums[name]}  {name}\n" for name in sorted(self.sums)))
        if self._final.exists():
            self._final.rename(trash)
        self._draft.rename(self._final)


def _identity(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


@contextmanager
def _readable_by_all() -> Iterator[None]:
    """Nothing in the output is secret, and a host's services must be able to read it. The cache stays private."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def make(settings: Settings, directory: Path, arch: str, own_kernel: bool) -> None:
    dependencies = wheels.dependencies(settings.cache, arch)
    with _readable_by_all():
        directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=".") as name:
        scratch = Path(name)
        with _readable_by_all():
            wheels.build_ramet(scratch / "wheel")
        target = base.Target(arch, wheels.extract_guestd(scratch / "wheel", arch, scratch))
        images = asyncio.run(_images(settings, target, own_kernel))
        with step(f"Writing {directory}"), _readable_by_all():
            output = Output(directory, scratch / "draft")
            for file, source in (_files_in(dependencies, "wheels") | _files_in(scratch / "wheel", "wheels")).items():
                output.add(file, source)
            digests = {file: output.add(f"images/{file}", source) for file, source in sorted(images.items())}
            index = prebuilt.Index(format_version=prebuilt.FORMAT_VERSION, architecture=arch, sha256=digests)
            (scratch / prebuilt.INDEX).write_text(index.model_dump_json(indent=2) + "\n")
            output.add(f"images/{prebuilt.INDEX}", scratch / prebuilt.INDEX)
            output.publish(scratch / "old")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=kernel.TARGETS, default=platform.machine())
    parser.add_argument("--kernel", choices=("ramet", "debian"), default="ramet")
    parser.add_argument("--output", type=Path, default=Path("dist"), help="gets a directory named after --arch")
    arguments = parser.parse_args()
    try:
        settings = load_settings().model_copy(update={"images": None})
        prepare_process(settings)
        make(settings, arguments.output / arguments.arch, arguments.arch, arguments.kernel == "ramet")
    except RametError as error:
        console.print(f"Error: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
