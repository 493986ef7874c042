"""Lets a VM's process with no privileges open the tap in its slot's namespace."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hostagent.network import namespaces, wiring


async def give_tap_to(uid: int, namespace: Path) -> None:
    """Call it before the VM opens the tap. Most kernels let anyone open a tap that has no owner, but not all do."""

    def give() -> None:
        with namespace.open() as file:
            namespaces.enter_network_namespace(file.fileno())
        wiring.set_tap_owner(uid)

    thread = ThreadPoolExecutor(1)  # It ends in the slot's namespace.
    try:
        await asyncio.wrap_future(thread.submit(give))
    finally:
        thread.shutdown(wait=False)
