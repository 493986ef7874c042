"""Choosing between KVM and emulation."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hostagent import host
from hostagent.engines.qemu_command import PROGRAM, Accelerator, accelerator_options, kernel_arguments
from hostagent.programs import Child
from ramet.errors import SetupError

PROBE_TIMEOUT_S = 30


@dataclass(frozen=True)
class Choice:
    accelerator: Accelerator
    reason: str

    def __str__(self) -> str:
        return f"{'KVM' if self.accelerator == 'kvm' else 'emulation'} ({self.reason})"


def _missing_for_kvm() -> str | None:
    if not host.cpu_flags() & {"vmx", "svm"}:
        return "the CPU shows no virtualisation; turn it on in the firmware, or use a host that has it"
    if not Path("/dev/kvm").exists():
        return f"there is no /dev/kvm; run: sudo modprobe {'kvm_intel' if 'vmx' in host.cpu_flags() else 'kvm_amd'}"
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "you may not open /dev/kvm; run: sudo usermod -aG kvm $USER, then log in again"
    return None


async def probe(accelerator: Accelerator, kernel: Path) -> str | None:
    """Boot the kernel with no disk, up to the point where it misses one. Returns what went wrong, if anything."""
    machine = ["-machine", "microvm", "-m", "128", "-nodefaults", "-no-reboot", "-display", "none"]
    boot = ["-serial", "file:/dev/stdout", "-kernel", str(kernel), "-append", kernel_arguments(accelerator)]
    child = Child([PROGRAM, *machine, *accelerator_options(accelerator), *boot])
    try:
        await asyncio.wait([child.exited], timeout=PROBE_TIMEOUT_S)
    finally:
        await child.kill()
    if "Unable to mount root fs" in child.output:
        return None
    return f"a probe VM did not boot: {child.output.strip()[-300:] or f'it printed nothing in {PROBE_TIMEOUT_S} s'}"


async def choose(wanted: Literal["auto", "kvm", "tcg"], kernel: Path | None) -> Choice:
    """With no kernel at hand yet, the probe is left out."""
    if wanted == "tcg":
        return Choice("tcg", "RAMET_ACCEL=tcg")
    problem = _missing_for_kvm() or (await probe("kvm", kernel) if kernel else None)
    if problem is None:
        return Choice("kvm", "a probe VM booted" if kernel else "not probed until the base template is built")
    if wanted == "kvm":
        raise SetupError(f"RAMET_ACCEL=kvm, but {problem}.")
    return Choice("tcg", problem)
