"""Compiles guestd and copies the base template's recipe into the package, whenever a wheel is built."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AssetsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        images = Path(self.root, "images")
        assets = Path(self.root, "hostagent", "_assets")
        shutil.rmtree(assets, ignore_errors=True)
        shutil.copytree(images / "base", assets / "base")
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-linux-musl"]
        flags = ["-std=gnu11", "-O2", "-static", "-s", "-Wall", "-Wextra", "-Werror"]
        sources = sorted(images.glob("guestd/*.c"))
        subprocess.run([*compiler, *flags, "-o", assets / "guestd-x86_64", *sources], check=True)
