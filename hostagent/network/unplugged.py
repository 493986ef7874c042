"""A slot that leads nowhere, for an engine that cannot run a network card without a tap."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from hostagent.network import namespaces, wiring
from hostagent.network.base import Slot
from ramet.errors import SetupError


@contextmanager
def unplugged_slot() -> Iterator[Slot]:
    """A namespace with the tap and no uplink. Needs root. A process that has joined it keeps it after the block."""
    try:
        with ThreadPoolExecutor(1) as thread:  # It ends in the new namespace.
            fd = thread.submit(_build).result()
    except PermissionError as error:
        raise SetupError("Only root can make a network namespace for a VM. Run Ramet as root.") from error
    try:
        yield Slot(index=0, tap_fd=None, namespace=namespaces.path_of(fd))
    finally:
        os.close(fd)


def _build() -> int:
    wiring.enter_new_router()
    wiring.add_lasting_tap()
    return namespaces.open_network_namespace()
