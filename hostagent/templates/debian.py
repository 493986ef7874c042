"""Fetches Debian's packages and lays them out, with no privilege and without running anything from them."""

import os
import shutil
from pathlib import Path

from hostagent.programs import run
from ramet.errors import RametError, SetupError

SUITE = "bookworm"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# Debian's name for each.
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# In the order in which they depend on each other.
MODULES = (
    *("virtio_ring", "virtio", "virtio_mmio", "virtio_blk", "virtio_console"),
    *("failover", "net_failover", "virtio_net"),
)


class Archive:
    """The host's apt, with a configuration, package lists and a cache of its own. It checks Debian's signatures."""

    def __init__(self, directory: Path, mirror: str, arch: str = "x86_64") -> None:
        if not KEYRING.is_file():
            raise SetupError(f"{KEYRING} is missing. Run: sudo apt-get install debian-archive-keyring")
        self._mirror, self._architecture = mirror, ARCHITECTURES[arch]
        self._archives = directory / "var/cache/apt/archives"
        for part in ("apt.conf.d", "preferences.d", "sources.list.d"):
            (directory / "etc/apt" / part).mkdir(parents=True)
        (directory / "var/lib/apt/lists/partial").mkdir(parents=True)
        (self._archives / "partial").mkdir(parents=True)
        (directory / "status").touch()
        sources = [("debian", SUITE), ("debian", f"{SUITE}-updates"), ("debian-security", f"{SUITE}-security")]
        (directory / "etc/apt/sources.list").write_text(
            "".join(f"deb [signed-by={KEYRING}] {mirror}/{archive} {suite} main\n" for archive, suite in sources)
        )
        options = {
            "Dir": directory,
            "Dir::State::status": directory / "status",
            "APT::Architecture": self._architecture,
            "APT::Architectures": self._architecture,
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": "root",  # As root, apt would switch to a user that cannot enter our directory.
            "APT::Update::Error-Mode": "any",
            "Acquire::Languages": "none",
            "Acquire::Retries": "3",
        }
        (directory / "apt.conf").write_text("".join(f'{name} "{value}";\n' for name, value in options.items()))
        proxies = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
        self._env = {**proxies, "APT_CONFIG": str(directory / "apt.conf")}

    async def _apt(self, *arguments: str) -> str:
        try:
            return await run("apt-get", "-qq", "--yes", *arguments, env=self._env)
        except RametError as error:
            raise SetupError(
                f"Cannot fetch Debian's packages from {self._mirror}. RAMET_DEBIAN_MIRROR names another.\n{error}"
            ) from error

    async def update(self) -> None:
        await self._apt("update")

    async def download(self, *wanted: str) -> list[Path]:
        """Returns the files of those packages, and of all they need, that no earlier call returned."""
        before = set(self._archives.glob("*.deb"))
        await self._apt("install", "--download-only", *wanted)
        return sorted(set(self._archives.glob("*.deb")) - before)

    async def download_kernel(self) -> Path:
        packages = await self.download(f"linux-image-cloud-{self._architecture}")
        return next(path for path in packages if path.name.startswith("linux-image-") and path.name[12].isdigit())


async def _tarball(package: Path, option: str, target: Path) -> None:
    with target.open("wb") as file:
        await run("dpkg-deb", option, package, stdout=file.fileno())


async def extract_kernel(package: Path, scratch: Path, target: Path) -> None:
    """Lays `target` out as BootFiles.assemble reads it."""
    await run("dpkg-deb", "--extract", package, scratch)
    (image,) = scratch.glob("boot/vmlinuz-*")
    (target / "modules").mkdir(parents=True)
    shutil.copyfile(image, target / "vmlinuz")
    (target / "release").write_text(image.name.removeprefix("vmlinuz-"))
    for number, name in enumerate(MODULES):
        (module,) = scratch.glob(f"**/{name}.ko")
        shutil.copyfile(module, target / "modules" / f"{number:02}-{module.name}")
    shutil.rmtree(scratch)


def make_root(root: Path) -> None:
    (root / "debs").mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    # Whatever our umask is, dpkg will keep the modes of directories that exist.
    for directory in (root, root / "usr", *(root / "usr").iterdir()):
        directory.chmod(0o755)


async def add_package(package: Path, root: Path, *, extract: bool) -> None:
    """Put an uncompressed copy in /debs, since xz is slow under emulation, and maybe extract it as well."""
    control, data = package.with_suffix(".control"), package.with_suffix(".data")
    await _tarball(package, "--ctrl-tarfile", control)
    await _tarball(package, "--fsys-tarfile", data)
    if extract:
        await run("tar", "--extract", "--preserve-permissions", "--keep-directory-symlink", "-f", data, "-C", root)
    members = {"debian-binary": b"2.0\n", "control.tar": control.read_bytes(), "data.tar": data.read_bytes()}
    with (root / "debs" / package.name).open("wb") as archive:
        archive.write(b"!<arch>\n")
        for name, content in members.items():  # Each is of even size, so none needs padding.
            archive.write(f"{name:<16}{0:<12}{0:<6}{0:<6}{100644:<8}{len(content):<10}`\n".encode() + content)
    control.unlink()
    data.unlink()
