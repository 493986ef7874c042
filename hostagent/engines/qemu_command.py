"""QEMU's command line.

The machine described here is part of every snapshot's device state. Any change that a guest could see needs a new
MACHINE_VERSION, with the old machine kept for the snapshots that have it.

The aarch64 machine is exempt. It is emulated only to build that architecture's base template, and is never saved.
"""

import json
from dataclasses import dataclass
from typing import Literal

from hostagent import host
from hostagent.disks.base import Disk
from hostagent.disks.qcow2 import Qcow2Disk
from hostagent.engines.base import VmSpec
from hostagent.guest.kernel import BootFiles
from hostagent.network.base import GUEST_MAC, TAP_NAME, Slot
from hostagent.programs import find
from ramet.files import MIB

PROGRAM = "qemu-system-x86_64"
MACHINE_VERSION = 2

Accelerator = Literal["kvm", "tcg"]

# x86-64-v2, which NumPy's wheels need. Anything newer is slow to emulate, and libraries would prefer it.
# Without `arat` Linux distrusts the APIC timer while idle, and so ticks 250 times a second for ever.
_EMULATED_CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+arat,-svm"


@dataclass(frozen=True)
class Descriptors:
    monitor: int
    guest_listener: int
    state: int | None


def accelerator_options(accelerator: Accelerator) -> list[str]:
    if accelerator == "kvm":
        return ["-accel", "kvm", "-cpu", "host"]
    # Translated code takes host memory only as it is made. Python alone overflows 32 MiB, and then runs 4x slower.
    return ["-accel", "tcg,tb-size=128", "-cpu", _EMULATED_CPU]


def kernel_arguments(accelerator: Accelerator) -> str:
    # With -no-reboot, a panic or a reboot ends the process.
    arguments = "console=ttyS0 quiet panic=-1 reboot=t i8042.noaux i8042.nomux i8042.nopnp cryptomgr.notests"
    # A huge page is 2 MiB to copy at a fork, and no longer shared, for the sake of one byte written.
    arguments += " transparent_hugepage=madvise"
    if accelerator == "tcg":
        # An emulated guest reads the host's TSC and hangs when it tries to calibrate it. It does not speculate.
        arguments += f" tsc_early_khz={host.tsc_khz()} tsc=reliable no_timer_check mitigations=off"
        # With random addresses every new process is translated afresh, which makes short commands 4x slower.
        arguments += " norandmaps"
    return arguments


@dataclass(frozen=True)
class _Machine:
    options: list[str]
    kernel_arguments: str


def program(arch: str) -> str:
    return find(PROGRAM) if arch == "x86_64" else find("qemu-system-aarch64", "qemu-system-arm")


def _machine(arch: str, accelerator: Accelerator) -> _Machine:
    if arch == "x86_64":
        # Linux never uses this machine's PIT, which would still wake QEMU 36 times a second.
        board = "microvm,pit=off,memory-backend=ram,suppress-vmdesc=on,x-option-roms=on"
        return _Machine(["-machine", board, *accelerator_options(accelerator)], kernel_arguments(accelerator))
    # Later CPUs have pointer authentication and SVE, which are slow to emulate.
    return _Machine(
        ["-machine", "virt,memory-backend=ram", "-accel", "tcg,tb-size=128", "-cpu", "cortex-a72"],
        "console=ttyAMA0 quiet panic=-1 cryptomgr.notests mitigations=off norandmaps",
    )


def _disk_options(disk: Disk) -> list[str]:
    if isinstance(disk, Qcow2Disk):
        nodes, top = disk.blockdevs, disk.top
    else:
        top = "root"
        nodes = [{"driver": "host_device", "filename": str(disk.device), "node-name": top, "locking": "off"}]
    options = [option for node in nodes for option in ("-blockdev", json.dumps(node))]
    return [*options, "-device", f"virtio-blk-device,drive={top}"]


def _netdev(slot: Slot) -> str:
    if slot.namespace:
        # With no vnet header the guest sees the same card as on any other uplink, so snapshots move between them.
        return f"tap,id=net,ifname={TAP_NAME},script=no,downscript=no,vnet_hdr=off"
    return "hubport,id=net,hubid=0" if slot.tap_fd is None else f"tap,id=net,fd={slot.tap_fd}"


def command(spec: VmSpec, accelerator: Accelerator, fds: Descriptors, arch: str = "x86_64") -> list[str]:
    machine = _machine(arch, accelerator)
    memory = {
        "qom-type": "memory-backend-file",
        "id": "ram",
        "size": spec.resources.memory_mb * MIB,
        "mem-path": str(spec.memory),
        "share": False,
        "merge": False,
        "dump": False,
    }
    # There is no balloon on purpose: QEMU's would punch holes in the memory file that other VMs share.
    options = [
        *([find("nsenter", "util-linux"), f"--net={spec.slot.namespace}"] if spec.slot.namespace else []),
        *(program(arch), "-S", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"),
        *machine.options,
        *("-smp", str(spec.resources.cpu_count), "-m", str(spec.resources.memory_mb), "-object", json.dumps(memory)),
        # Device state saved without RAM has no configuration section, so the loader must not expect one.
        *("-global", "migration.send-configuration=off"),
        *("-chardev", f"socket,id=monitor,fd={fds.monitor},server=on,wait=off", "-mon", "chardev=monitor,mode=control"),
        *("-chardev", "file,id=console,path=/dev/stdout", "-serial", "chardev:console"),
        *_disk_options(spec.disk),
        *("-netdev", _netdev(spec.slot)),
        *("-device", f"virtio-net-device,netdev=net,mac={GUEST_MAC}"),
        *("-chardev", f"socket,id=guestd,fd={fds.guest_listener},server=on,wait=on"),
        *("-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=guestd,name=ramet"),
    ]
    if isinstance(spec.start, BootFiles):
        boot = ["-kernel", str(spec.start.kernel), "-initrd", str(spec.start.initramfs)]
        return [*options, *boot, "-append", machine.kernel_arguments]
    return [*options, "-incoming", f"fd:{fds.state}"]
