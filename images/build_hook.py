"""Compiles the guest's programs and copies the base template's recipe into the package, whenever a wheel is built."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ARCHITECTURES = ("x86_64", "aarch64")
PROGRAMS = ("guestd", "unpacker")


class AssetsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        images = Path(self.root, "images")
        assets = Path(self.root, "hostagent", "_assets")
        shutil.rmtree(assets, ignore_errors=True)
        shutil.copytree(images / "base", assets / "base")
        flags = ["-std=gnu11", "-O2", "-static", "-s", "-Wall", "-Wextra", "-Werror"]
        # An editable install runs on this machine only, and each architecture costs a build of musl.
        for arch in [platform.machine()] if version == "editable" else ARCHITECTURES:
            compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{arch}-linux-musl"]
            for program in PROGRAMS:
                sources = sorted(images.glob(f"{program}/*.c"))
                subprocess.run([*compiler, *flags, "-o", assets / f"{program}-{arch}", *sources], check=True)
