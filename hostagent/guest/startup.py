"""Bringing a guest from a resumed VM to one that takes commands."""

import asyncio
import ipaddress
import time

from hostagent.engines.base import Vm
from hostagent.guest.client import Command, Guest
from hostagent.network.base import GATEWAY_ADDRESS, GUEST_ADDRESS, PREFIX_LENGTH
from hostagent.snapshots.manifest import Workload
from ramet.errors import GuestUnresponsive
from ramet.telemetry.phases import lap

BOOT_TIMEOUT_S = 120
RESTORE_TIMEOUT_S = 30
CLOCK_TOLERANCE_S = 0.3


async def after_boot(vm: Vm, guest: Guest, hostname: str) -> None:
    try:
        async with asyncio.timeout(BOOT_TIMEOUT_S):
            await guest.link.connect(vm.dial, maybe_torn=False)
            lap("boot")
            await guest.set_network(ipaddress.IPv4Interface((GUEST_ADDRESS, PREFIX_LENGTH)), GATEWAY_ADDRESS)
            await guest.wake(hostname)
            lap("wake")
    except TimeoutError:
        raise GuestUnresponsive(f"The guest did not finish booting in {BOOT_TIMEOUT_S} s.") from None


async def after_restore(vm: Vm, guest: Guest, hostname: str, *, was_frozen: bool) -> None:
    try:
        async with asyncio.timeout(RESTORE_TIMEOUT_S):
            await guest.link.connect(vm.dial, maybe_torn=not was_frozen)
            lap("greet")
            began = time.monotonic()
            await guest.wake(hostname)
            # The time we sent is old by as long as a crowded host took to deliver it.
            if time.monotonic() - began > CLOCK_TOLERANCE_S:
                await guest.wake()
            lap("wake")
    except TimeoutError:
        raise GuestUnresponsive(
            f"The restored guest did not answer in {RESTORE_TIMEOUT_S} s. Its files are whole: "
            'to boot from them, connect with on_resume="reboot".'
        ) from None


async def rehearse(vm: Vm, workload: Workload) -> None:
    """Take a paused, freshly restored VM through a first command, and leave it paused and frozen again.

    An emulator has then translated the code on that path, which is most of what a first command costs. Under KVM its
    pages are mapped.
    """
    if not workload.rehearsal:
        return
    guest = Guest()
    try:
        async with asyncio.timeout(RESTORE_TIMEOUT_S):
            await vm.resume()
            await after_restore(vm, guest, "", was_frozen=True)
            await guest.run_quietly(Command(workload.rehearsal, workload.user, workload.environment))
            await guest.freeze()
            await vm.pause()
    finally:
        guest.link.close()
