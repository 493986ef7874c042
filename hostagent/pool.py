"""Machines restored ahead of time, so that a create has only to let one run."""

import asyncio
import time

from hostagent.guest import startup
from hostagent.machine import Launcher, Machine
from hostagent.snapshots.manifest import Manifest
from ramet.errors import SandboxGone
from ramet.tasks import Background

# A refill at once would compete with the first command of the sandbox that caused it.
QUIET_S = 0.4


class WarmPool:
    def __init__(self, launcher: Launcher, manifest: Manifest, size: int) -> None:
        self._launcher, self._size = launcher, size
        self.manifest = manifest
        self._ready: list[Machine] = []
        self._last_taken = 0.0
        self._background = Background()
        self._filling: asyncio.Task[None] | None = None

    async def fill(self) -> None:
        while len(self._ready) < self._size:
            while (wait_s := self._last_taken + QUIET_S - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            machine = await self._launcher.restore(self.manifest)
            try:
                await startup.rehearse(machine.vm, self.manifest.workload)
            except BaseException:
                await machine.destroy()
                raise
            self._ready.append(machine)

    async def take(self) -> Machine | None:
        """A machine that is already running, if there is one."""
        self._last_taken = time.monotonic()
        machine = self._ready.pop() if self._ready else None
        if self._filling is None or self._filling.done():
            self._filling = self._background.start("filling the warm pool", self.fill())
        if machine:
            try:
                await machine.vm.resume()
            except SandboxGone:
                await machine.destroy()
                return None
        return machine

    async def close(self) -> None:
        await self._background.close()
        while self._ready:
            await self._ready.pop().destroy()
