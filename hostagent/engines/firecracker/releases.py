"""The Firecracker releases that a host has installed, one directory each. Old ones stay for old snapshots."""

import re
from dataclasses import dataclass
from pathlib import Path

from hostagent.programs import run
from ramet.errors import SetupError

Version = tuple[int, int, int, bool]
"""The last part is false for a development build, which comes before the release of its number."""

# In 1.16 a pause and a resume with no snapshot between them block vsock for good.
OLDEST: Version = (1, 17, 0, False)


@dataclass(frozen=True)
class Release:
    directory: Path
    version: str
    state_format: str

    @property
    def can_skip_sync(self) -> bool:
        return parse(self.version) >= (1, 17, 0, True)


def parse(version: str) -> Version:
    number, dash, _ = version.partition("-")
    major, minor, patch = map(int, number.split("."))
    return major, minor, patch, not dash


async def _ask(program: Path, flag: str) -> str:
    said = await run(program, flag)
    found = re.search(r"v(\d+\.\d+\.\d+\S*)", said)
    if not found:
        raise SetupError(f"`{program} {flag}` printed no version: {said.strip()}")
    return found[1]


async def _read(directory: Path) -> Release:
    if not (directory / "jailer").is_file():
        raise SetupError(f"{directory} has firecracker but no jailer. Ramet runs Firecracker only under its jailer.")
    version, jailer = await _ask(directory / "firecracker", "--version"), await _ask(directory / "jailer", "--version")
    if jailer != version:
        raise SetupError(f"{directory} has Firecracker {version} but jailer {jailer}. Install both from one release.")
    return Release(directory, version, await _ask(directory / "firecracker", "--snapshot-version"))


async def installed(root: Path) -> list[Release]:
    """Newest first, and never empty."""
    found = [await _read(program.parent) for program in root.glob("*/firecracker")]
    usable = [release for release in found if parse(release.version) >= OLDEST]
    if not usable:
        has = f"only {', '.join(release.version for release in found)}" if found else "none"
        raise SetupError(
            f"Ramet needs Firecracker 1.17 or later as {root}/VERSION/firecracker (RAMET_FIRECRACKER_DIR), "
            f"and found {has}. The onboarding playbook installs it."
        )
    return sorted(usable, key=lambda release: parse(release.version), reverse=True)
