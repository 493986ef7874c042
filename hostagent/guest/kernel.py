"""What a VM boots: a kernel, and an initramfs that holds guestd and the kernel's drivers."""

import hashlib
import platform
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ramet.errors import SetupError
from ramet.files import replacing

ASSETS = Path(__file__).parent.parent / "_assets"


def guestd_path() -> Path:
    path = ASSETS / f"guestd-{platform.machine()}"
    if not path.is_file():
        raise SetupError(f"Ramet has no guest daemon for {platform.machine()}. It runs on x86_64 and aarch64.")
    return path


def _cpio_member(number: int, name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    """One member of a "newc" archive, the only kind that Linux unpacks."""
    fields = (number, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(name) + 1, 0)
    head = b"070701" + b"".join(b"%08X" % field for field in fields) + name.encode() + b"\0"
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


@dataclass(frozen=True)
class BootFiles:
    kernel: Path
    initramfs: Path
    kernel_release: str
    """With a digest of the kernel's bytes, since two builds from different configurations have the same release."""
    guestd_digest: str
    uncompressed_kernel: Path | None = None
    """What Firecracker boots. Debian's kernel comes without one."""

    @classmethod
    def assemble(cls, kernel_directory: Path, initramfs: Path, daemon: Path | None = None) -> Self:
        """`kernel_directory` holds `vmlinuz` and `release`, and maybe `vmlinux` and `modules/`.

        The modules' names sort in the order to load them. `daemon` is the guestd of a kernel for another architecture.
        """
        guestd = (daemon or guestd_path()).read_bytes()
        members = [
            _cpio_member(1, "init", stat.S_IFREG | 0o755, guestd),
            _cpio_member(2, "dev", stat.S_IFDIR | 0o755),
            _cpio_member(3, "dev/console", stat.S_IFCHR | 0o600, device=(5, 1)),
            _cpio_member(4, "modules", stat.S_IFDIR | 0o755),
        ]
        for number, module in enumerate(sorted(kernel_directory.glob("modules/*")), start=5):
            members.append(_cpio_member(number, f"modules/{module.name}", stat.S_IFREG | 0o644, module.read_bytes()))
        archive = b"".join([*members, _cpio_member(0, "TRAILER!!!", 0)])
        # Unchanged is the usual case, and must work on a full disk.
        if not initramfs.is_file() or initramfs.read_bytes() != archive:
            with replacing(initramfs, durable=False) as file:
                file.write(archive)
        kernel, vmlinux = kernel_directory / "vmlinuz", kernel_directory / "vmlinux"
        uncompressed = vmlinux if vmlinux.is_file() else None
        digest = hashlib.sha256(kernel.read_bytes())
        digest.update(uncompressed.read_bytes() if uncompressed else b"")
        release = f"{(kernel_directory / 'release').read_text().strip()}+{digest.hexdigest()[:12]}"
        return cls(kernel, initramfs, release, hashlib.sha256(guestd).hexdigest()[:16], uncompressed)
