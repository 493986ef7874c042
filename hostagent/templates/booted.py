"""A template is a disk. It is booted once for each host class and size, and every create restores that boot."""

import asyncio
import hashlib

from hostagent.capture import Capturer
from hostagent.guest.client import Command
from hostagent.launcher import Launcher
from hostagent.network.base import GATEWAY_ADDRESS
from hostagent.sandbox import Sandbox
from hostagent.snapshots.manifest import Manifest
from hostagent.storage import Storage
from ramet.tasks import SingleFlight
from ramet.wire import Resources

MAX_SIZES = 8
WARM_TIMEOUT_MS = 60_000


class BootedTemplates:
    def __init__(self, storage: Storage, launcher: Launcher, capturer: Capturer) -> None:
        self._storage, self._launcher, self._capturer = storage, launcher, capturer
        self._host_class = hashlib.sha256(launcher.host_class.model_dump_json().encode()).hexdigest()[:12]
        self._boots = SingleFlight[Manifest]()

    def _name(self, template: Manifest, resources: Resources) -> str:
        return f"{template.id}-on-{self._host_class}-{resources.cpu_count}x{resources.memory_mb}"

    def boots_of(self, template_id: str) -> list[Manifest]:
        return self._storage.snapshots.starting_with(f"{template_id}-on-")

    async def get(self, template: Manifest, resources: Resources) -> Manifest:
        name = self._name(template, resources)
        if name in self._storage.snapshots:
            return self._storage.snapshots.get(name)
        return await self._boots.run(name, lambda: self._boot(template, resources, name))

    async def _boot(self, template: Manifest, resources: Resources, name: str) -> Manifest:
        sandbox = Sandbox("template", await self._launcher.boot(template, resources), template.id, template.workload)
        try:
            await sandbox.machine.vm.resume()
            await sandbox.finish_boot()
            with sandbox.guest.write_file("root", "/etc/resolv.conf") as file:
                await file.write(f"nameserver {GATEWAY_ADDRESS}\n".encode())
                await file.finish()
            if template.workload.warm_command:
                arguments = ["/bin/sh", "-c", template.workload.warm_command]
                command = Command(
                    arguments, template.workload.user, template.workload.environment, timeout_ms=WARM_TIMEOUT_MS
                )
                await sandbox.guest.run_quietly(command)
            manifest = await self._capturer.capture(sandbox, name, "pause", require_answer=True)
        finally:
            await asyncio.shield(sandbox.stop("it was a template's boot"))
        self._storage.snapshots.upload_later(name)
        await self._drop_unlikely(template, name)
        return manifest

    async def _drop_unlikely(self, template: Manifest, newest: str) -> None:
        """Boots are a cache. Those for other host classes are of no use here, and rare sizes must not pile up."""
        kept = (newest, self._name(template, template.resources))
        others = [boot.id for boot in self.boots_of(template.id) if boot.id not in kept]
        usable = [name for name in others if self._host_class in name][-(MAX_SIZES - len(kept)) :]
        for name in others:
            if name not in usable:
                await self._storage.snapshots.delete(name)
