"""Bringing a guest from a resumed VM to one that takes commands."""

import asyncio
import ipaddress
import time

from hostagent.engines.base import Vm
from hostagent.guest.client import Guest
from hostagent.network.base import GATEWAY_ADDRESS, GUEST_ADDRESS, PREFIX_LENGTH
from ramet.errors import GuestUnresponsive

BOOT_TIMEOUT_S = 120
RESTORE_TIMEOUT_S = 30
CLOCK_TOLERANCE_S = 0.3


async def after_boot(vm: Vm, guest: Guest, hostname: str) -> None:
    try:
        async with asyncio.timeout(BOOT_TIMEOUT_S):
            await guest.link.connect(vm.dial, maybe_torn=False)
            await guest.set_network(ipaddress.IPv4Interface((GUEST_ADDRESS, PREFIX_LENGTH)), GATEWAY_ADDRESS)
            await guest.wake(hostname)
    except TimeoutError:
        raise GuestUnresponsive(f"The guest did not finish booting in {BOOT_TIMEOUT_S} s.") from None


async def after_restore(vm: Vm, guest: Guest, hostname: str, *, was_frozen: bool) -> None:
    try:
        async with asyncio.timeout(RESTORE_TIMEOUT_S):
            await guest.link.connect(vm.dial, maybe_torn=not was_frozen)
            began = time.monotonic()
            await guest.wake(hostname)
            # The time we sent is old by as long as a crowded host took to deliver it.
            if time.monotonic() - began > CLOCK_TOLERANCE_S:
                await guest.wake()
    except TimeoutError:
        raise GuestUnresponsive(
            f"The restored guest did not answer in {RESTORE_TIMEOUT_S} s. Its files are whole: "
            'to boot from them, connect with on_resume="reboot".'
        ) from None
