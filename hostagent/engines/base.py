"""The interface to a hypervisor."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hostagent.disks.base import Disk
from hostagent.guest.kernel import BootFiles
from hostagent.memory.layer import Pages
from hostagent.network.base import Slot
from hostagent.snapshots.manifest import EngineIdentity, HostClass
from ramet.errors import RametError
from ramet.wire import Resources


@dataclass(frozen=True)
class VmSpec:
    resources: Resources
    memory: Path
    """Mapped privately and never written. All zeros for a boot."""
    disk: Disk
    slot: Slot
    start: BootFiles | Path
    """What to boot, or the device state to restore."""


class Vm(ABC):
    """One VM process. Once it has exited, all but `stop` and `exited` raise SandboxGone with the cause."""

    pid: int
    stalled: RametError | None = None
    """Set while the host keeps the VM from running. It goes on by itself once the cause is gone."""
    on_stall: Callable[[RametError], None] | None = None

    @abstractmethod
    async def resume(self) -> None:
        """Let the VM run. Repeatable."""

    @abstractmethod
    async def pause(self) -> None:
        """Stop the CPUs, and wait for the devices to finish what they began. Repeatable."""

    @abstractmethod
    async def prepare_save(self) -> None:
        """Do what the next `save` needs that can be done while the VM runs. Calling it is optional."""

    @abstractmethod
    async def save(self, state: Path) -> Pages:
        """With the VM paused, write its device state and return its changed pages.

        Those include every page that differs from any memory this VM was started from or saved with, so a capture that
        is thrown away loses nothing. If this raises and the VM has not exited, it can be resumed.
        """

    @abstractmethod
    async def dial(self) -> socket.socket:
        """Open a new connection to guestd, after the one before it has been closed."""

    @abstractmethod
    async def exited(self) -> str:
        """Wait for the process to end, and say in a clause why it did."""

    @abstractmethod
    async def stop(self) -> None:
        """Kill the process, and remove all that the engine made for it. Repeatable; never raises."""


class Engine(ABC):
    identity: EngineIdentity

    @abstractmethod
    async def launch(self, spec: VmSpec) -> Vm:
        """Return a paused VM that needs only `resume`. If this raises, nothing is left behind."""

    @abstractmethod
    def obstacle(self, captured_on: HostClass, here: HostClass) -> str | None:
        """Say in a clause why memory captured on one host class cannot be restored here, or None if it can."""
