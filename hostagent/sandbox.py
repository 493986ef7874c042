"""One run of a sandbox on this host."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from datetime import UTC, datetime

from hostagent.audit.trail import Trail
from hostagent.density.activity import Activity
from hostagent.guest import startup
from hostagent.guest.client import Guest
from hostagent.history import History, Log
from hostagent.machine import Machine
from hostagent.snapshots.manifest import Manifest, Workload
from ramet.blame import End
from ramet.errors import RametError, SandboxGone, StandingStill
from ramet.network_policy import NetworkPolicy

MOVING = "it is moving to another host, where its processes go on; connect to them again by pid"
_BY_END = {End.MOVING: MOVING, End.ROLLED_BACK: "it was rolled back to a snapshot"}

GuestFor = Callable[[str, Callable[[RametError], None]], Guest]
"""Takes a sandbox's id, and what to call when the link is lost for good."""


class Rewound(RametError):
    """Not a SandboxGone, which shares its code: the sandbox runs."""

    code = End.REWOUND.value


def rewind_to(microseconds: int) -> str:
    return f"went back to its checkpoint of {datetime.fromtimestamp(microseconds // 10**6, UTC):%Y-%m-%dT%H:%M:%SZ}"


class Sandbox:
    def __init__(
        self,
        sandbox_id: str,
        machine: Machine,
        origin: str,
        workload: Workload,
        guest_for: GuestFor = lambda _, on_broken: Guest(on_broken),
    ) -> None:
        self.id = sandbox_id
        self.machine = machine
        self.origin = origin
        """The snapshot that it last equalled."""
        self.workload = workload
        self.network = NetworkPolicy()
        self.guest = guest_for(sandbox_id, self.die)
        self.exclusive = asyncio.Lock()
        """Held for a capture and for the end."""
        self.gone: SandboxGone | None = None
        self.on_death: Callable[[], None] | None = None
        self.history = History()
        self.trail = Trail()
        self.activity = Activity()
        self.guard: Callable[[], Awaitable[None]] | None = None
        """For one with a lease: holds its present VM to that. A new VM may not run before."""
        self.untold_rewind: int | None = None
        """When the checkpoint that it went back to was taken, until a request has been told."""
        self.called_off: set[str] = set()
        """The snapshots of pauses that the control plane has given up, whose requests may still be on their way."""

    @property
    def log(self) -> Log:
        return self.history.log

    async def finish_boot(self) -> None:
        self.machine.vm.on_stall = self.guest.cancel_all
        await startup.after_boot(self.machine.vm, self.guest, self.id)

    async def finish_restore(self, manifest: Manifest) -> None:
        assert manifest.memory is not None
        self.machine.vm.on_stall = self.guest.cancel_all
        await startup.after_restore(self.machine.vm, self.guest, self.id, was_frozen=manifest.memory.frozen)

    async def rejoin(self) -> None:
        """Let an adopted VM go on, wherever in a capture the last agent left it. Waits as long as the guest takes."""
        self.machine.vm.on_stall = self.guest.cancel_all
        try:
            async with self.exclusive:
                await self.machine.vm.taken_over()
                self.machine.root.note_seal()
                await self.machine.vm.resume()
            await self.guest.link.connect(self.machine.vm.dial, maybe_torn=True)
            await self.guest.wake()
        except SandboxGone as gone:
            self.die(gone)

    def die(self, cause: RametError) -> None:
        if self.gone is None:
            self.disconnect(str(cause), cause.end if isinstance(cause, SandboxGone) else End.UNKNOWN)
            if self.on_death:
                self.on_death()

    def disconnect(self, reason: str, end: End) -> None:
        """End every request, with a clause that says why. The first reason stands."""
        self.gone = self.gone or SandboxGone(_BY_END.get(end, reason), end)
        self.guest.close(self.gone)

    def check_running(self) -> None:
        problem = self.gone or self.machine.vm.stalled
        if problem:
            raise copy(problem)
        if self.guard and self.machine.vm.process.is_stopped:
            raise StandingStill(
                "The sandbox stands still, as no control plane has renewed its lease. It goes on once one does."
            )

    def tell_of_rewind(self) -> None:
        """Refuse one request, or a client that was idle meanwhile would take old state for current."""
        if (taken_at := self.untold_rewind) is not None:
            self.untold_rewind = None
            self.machine.on_change()
            raise Rewound(
                f"The sandbox was lost and {rewind_to(taken_at)}, so all that it did since is undone. "
                "This request was not carried out. The next will be."
            )

    async def stop(self, reason: str, end: End = End.UNKNOWN) -> None:
        """Repeatable."""
        self.disconnect(reason, end)
        if self.exclusive.locked() and self.machine.vm.process.is_stopped:
            await self.machine.vm.process.kill()  # The capture would wait for it for ever.
        async with self.exclusive:
            await self.machine.destroy()
