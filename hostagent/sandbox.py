"""One run of a sandbox on this host."""

import asyncio
from collections.abc import Callable
from copy import copy

from hostagent.guest import startup
from hostagent.guest.client import Guest
from hostagent.history import History, Log
from hostagent.machine import Machine
from hostagent.snapshots.manifest import Manifest, Workload
from ramet.blame import End
from ramet.errors import RametError, SandboxGone
from ramet.network_policy import NetworkPolicy


class Sandbox:
    def __init__(self, sandbox_id: str, machine: Machine, origin: str, workload: Workload) -> None:
        self.id = sandbox_id
        self.machine = machine
        self.origin = origin
        """The snapshot that it last equalled."""
        self.workload = workload
        self.network = NetworkPolicy()
        self.guest = Guest(self.die)
        self.exclusive = asyncio.Lock()
        """Held for a capture and for the end."""
        self.gone: SandboxGone | None = None
        self.on_death: Callable[[], None] | None = None
        self.history = History()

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
        self.gone = self.gone or SandboxGone(reason, end)
        self.guest.close(self.gone)

    def check_running(self) -> None:
        problem = self.gone or self.machine.vm.stalled
        if problem:
            raise copy(problem)

    async def stop(self, reason: str, end: End = End.UNKNOWN) -> None:
        """Repeatable."""
        self.disconnect(reason, end)
        async with self.exclusive:
            await self.machine.destroy()
