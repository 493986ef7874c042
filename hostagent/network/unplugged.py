"""A slot that leads nowhere, for an engine that cannot run a network card without a tap."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from hostagent.network import namespaces, wiring
from hostagent.network.base import Slot


@contextmanager
def unplugged_slot() -> Iterator[Slot]:
    """A namespace with the tap and no uplink. Needs root. A process that has joined it keeps it after the block."""
    with ThreadPoolExecutor(1) as thread:  # It ends in the new namespace.
        fd = thread.submit(_build).result()
    try:
        yield Slot(index=0, tap_fd=None, namespace=namespaces.path_of(fd))
    finally:
        os.close(fd)


def _build() -> int:
    wiring.enter_slot_namespace()
    wiring.add_lasting_tap()
    with wiring.netlink_socket() as netlink:
        wiring.connect_tap(netlink)
    return namespaces.open_network_namespace()
