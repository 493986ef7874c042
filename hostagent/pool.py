"""Machines restored ahead of time, so that a create has only to let one run."""

import asyncio

from hostagent.guest import startup
from hostagent.launcher import Launcher
from hostagent.machine import Machine
from hostagent.snapshots.manifest import Manifest
from ramet.tasks import Background


class WarmPool:
    def __init__(self, launcher: Launcher, manifest: Manifest, size: int) -> None:
        self._launcher, self._size = launcher, size
        self.manifest = manifest
        self._ready: list[Machine] = []
        self._background = Background()
        self._filling: asyncio.Task[None] | None = None

    async def fill(self) -> None:
        while len(self._ready) < self._size:
            await self._launcher.quiet.wait()
            machine = await self._launcher.restore(self.manifest)
            try:
                await startup.rehearse(machine.vm, self.manifest.workload)
            except BaseException:
                await machine.destroy()
                raise
            self._ready.append(machine)

    async def take(self) -> Machine | None:
        """A paused machine, if there is one."""
        if self._filling is None or self._filling.done():
            self._filling = self._background.start("filling the warm pool", self.fill())
        while self._ready:
            machine = self._ready.pop()
            if not machine.vm.process.exited.done():
                return machine
            await machine.destroy()
        return None

    async def close(self) -> None:
        await self._background.close()
        while self._ready:
            await self._ready.pop().destroy()
