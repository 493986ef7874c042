"""The interface to a hypervisor."""

import asyncio
import hashlib
import itertools
import json
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from hostagent import classes
from hostagent.disks.base import Disk
from hostagent.engines.process import VmProcess
from hostagent.guest.kernel import BootFiles
from hostagent.memory.layer import Pages
from hostagent.network.base import Slot
from hostagent.snapshots.manifest import EngineIdentity, HostClass
from ramet.errors import RametError, SandboxGone
from ramet.tasks import Background
from ramet.wire import FORMAT_TRAIT, Resources, differences


class Berth(ABC):
    """What an engine has set up on a slot before it knows which VM will run there."""

    @abstractmethod
    async def close(self) -> None:
        """Repeatable; never raises."""


@dataclass(frozen=True)
class VmSpec:
    resources: Resources
    memory: Path
    """Mapped privately and never written. All zeros for a boot."""
    disk: Disk
    slot: Slot
    start: BootFiles | Path
    """What to boot, or the device state to restore."""
    engine: EngineIdentity | None = None
    """What `Engine.successor` said of the device state's engine. By default, the engine's own identity."""
    berth: Berth | None = None
    """From `Engine.prepare` on this slot. The launch uses it or closes it."""


class Vm(ABC):
    """One VM process. Once it has exited, all but `stop` and `exited` raise SandboxGone with the cause."""

    name: str
    """By which a later agent adopts it."""
    process: VmProcess
    returns_freed_pages = False
    """Whether memory that its guest frees goes back to the host."""
    stalled: RametError | None = None
    """Set while the host keeps the VM from running. It goes on by itself once the cause is gone."""
    on_stall: Callable[[RametError], None] | None = None
    _takeover: asyncio.Task[SandboxGone | None] | None = None

    @property
    def pid(self) -> int:
        return self.process.pid

    async def _unless_stopped(self, background: Background, work: Awaitable[None]) -> None:
        """A process that is stopped may go on only through its new agent, which so cannot wait for it to answer."""

        async def attempt() -> SandboxGone | None:
            try:
                await work
            except SandboxGone as gone:
                return gone  # Its waiter reports this. A VM that was killed as it stood still is no failure.
            return None

        self._takeover = takeover = background.start("taking over a VM", attempt())
        while not (takeover.done() or self.process.is_stopped):
            await asyncio.wait([takeover], timeout=0.1)
        if takeover.done():
            await self.taken_over()

    async def taken_over(self) -> None:
        """Wait for what `Engine.adopt` had to leave until the process goes on. Until then only `stop` may be called."""
        if self._takeover and (gone := await asyncio.shield(self._takeover)):
            raise gone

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

        Those include every page changed since the last save that was confirmed, or else since the launch, so a capture
        that is thrown away loses nothing. If this raises and the VM has not exited, it can be resumed. The connection
        to guestd may drop.
        """

    @abstractmethod
    def confirm_save(self) -> None:
        """The pages of the last save are kept elsewhere now, so later saves may leave them out."""

    @abstractmethod
    async def dial(self) -> socket.socket:
        """Open a new connection to guestd, after the one before it has been closed."""

    @abstractmethod
    async def exited(self) -> str:
        """Wait for the process to end, and say in a clause why it did."""

    @abstractmethod
    async def stop(self) -> None:
        """Kill the process, and remove all that the engine made for it. Repeatable; never raises."""


class SwappableVm(Vm):
    """A VM whose saves do not grow with its age, and which needs no new process to be put on a shorter disk chain."""

    @abstractmethod
    async def swap_disk(self, disk: Disk) -> None:
        """With the VM paused, use another disk of the same contents."""


class Engine(ABC):
    identity: EngineIdentity
    description: str
    """A few words for the operator."""
    prepares = False
    """Whether `prepare` does anything."""

    async def prepare(self, slot: Slot) -> Berth | None:
        """Do ahead what a launch on this slot can be spared, if there is any such thing."""
        return None

    @abstractmethod
    async def launch(self, spec: VmSpec) -> Vm:
        """Return a paused VM that needs only `resume`. If this raises, nothing is left behind."""

    @abstractmethod
    def check_survived(self, name: str) -> None:
        """Raises SandboxGone unless this VM of an earlier agent was still there when the engine was opened."""

    @abstractmethod
    async def adopt(self, name: str, resources: Resources, disk: Disk, engine: EngineIdentity) -> Vm:
        """Take over, paused or not, a VM that has survived. Raises SandboxGone if it has ended since."""

    @abstractmethod
    async def reclaim(self) -> None:
        """End and remove what earlier agents left and nobody adopted. Called once, before any launch."""

    @abstractmethod
    def needs(self, host: HostClass) -> dict[str, object]:
        """All that must be the same where memory is captured and where it is restored, and nothing else."""

    def obstacle(self, captured_on: HostClass, here: HostClass) -> str | None:
        """Say in a clause why memory captured on one host class cannot be restored here, or None if it can."""
        return differences(self.needs(captured_on), self.needs(here)) or classes.protocol_obstacle(captured_on)

    def identities(self) -> list[EngineIdentity]:
        """Every installed release, `identity` first."""
        return [self.identity]

    def class_key(self, host: HostClass) -> str:
        """Names a class to the scheduler. The database keeps these, so what goes into one may never change."""
        formats = [host.guest_protocol, host.snapshot_format]
        later = [] if formats == [1, "1.1.1"] else formats
        needs = json.dumps([self.needs(host), host.engine.state_format, *later], sort_keys=True)
        return f"{host.engine.name}-{hashlib.sha256(needs.encode()).hexdigest()[:12]}"

    def restorable(self, here: HostClass) -> dict[str, dict[str, str]]:
        """The keys of all classes for which there is no obstacle here, this host's own first, each with its traits."""
        found = dict[str, dict[str, str]]()
        choices = itertools.product(self.identities(), classes.GUEST_PROTOCOLS, classes.SNAPSHOT_FORMATS)
        for engine, protocol, formats in choices:
            host = here.model_copy(update={"engine": engine, "guest_protocol": protocol, "snapshot_format": formats})
            traits = self.needs(host) | {"guest protocol": protocol, FORMAT_TRAIT: formats}
            if engine.state_format:
                traits[f"{engine.name} snapshot format"] = engine.state_format
            found.setdefault(self.class_key(host), {name: str(value) for name, value in traits.items()})
        return found

    def successor(self, captured_by: EngineIdentity) -> EngineIdentity:
        """Which of this engine's releases restores that one's device state. There must be no obstacle."""
        return self.identity
