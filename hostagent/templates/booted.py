"""A template is a disk. It is booted once for each host class and size, and every create restores that boot."""

import asyncio
import hashlib
from contextlib import suppress

from hostagent.capture import Capturer
from hostagent.guest.messages import Command
from hostagent.guest.streams import GuestError
from hostagent.launcher import Launcher
from hostagent.sandbox import Sandbox
from hostagent.snapshots.manifest import Manifest
from hostagent.storage import Storage
from hostagent.templates.launch import launch_until_ready, start_workload
from hostagent.templates.settle import settle_boot
from hostagent.templates.shell import Log
from ramet.blobs.store import StoreUnavailable
from ramet.config import Settings
from ramet.errors import NotFound
from ramet.sharing_wire import BASE_PREFIX, BOOT_SEPARATOR
from ramet.tasks import SingleFlight
from ramet.telemetry.phases import lap, timed
from ramet.wire import Resources

MAX_SIZES = 8
WARM_TIMEOUT_S = 60


class BootedTemplates:
    def __init__(self, storage: Storage, launcher: Launcher, capturer: Capturer, settings: Settings) -> None:
        self._snapshots, self._launcher, self._capturer = storage.snapshots, launcher, capturer
        self._layers, self._settings = storage.layers, settings
        self.host_class = hashlib.sha256(launcher.host_class.model_dump_json().encode()).hexdigest()[:12]
        self._boots = SingleFlight[Manifest]()
        self._by_last_use = dict.fromkeys(self._snapshots.containing(BOOT_SEPARATOR))

    def _stem(self, template_id: str) -> str:
        return f"{template_id}{BOOT_SEPARATOR}{self.host_class}-"

    def _name(self, template_id: str, size: Resources) -> str:
        return f"{self._stem(template_id)}{size.cpu_count}x{size.memory_mb}x{size.disk_mb}"

    def boots_of(self, template_id: str) -> list[Manifest]:
        return self._snapshots.starting_with(template_id + BOOT_SEPARATOR)

    async def get(self, template: Manifest, resources: Resources) -> Manifest:
        name = self._name(template.id, resources)
        if name in self._by_last_use and name in self._snapshots:
            self._by_last_use[name] = self._by_last_use.pop(name)
            return self._snapshots.get(name)
        return await self._boots.run(name, lambda: self._find_or_boot(template, resources))

    async def _find_or_boot(self, template: Manifest, resources: Resources) -> Manifest:
        name, snapshots = self._name(template.id, resources), self._snapshots
        with snapshots.use(template.id), snapshots.use(name), self._layers.keep(template.layers):
            await snapshots.delete(name)  # It may be on its way out of the cache.
            with suppress(StoreUnavailable):  # The host may have all that a boot needs.
                if await snapshots.look_up(name):  # Another host of this class has booted it.
                    await self._keep(template, name)
                    return snapshots.get(name)
            with timed("hostagent", "boot"):
                return await self.boot(template, resources)

    async def boot(self, template: Manifest, resources: Resources, log: Log | None = None) -> Manifest:
        """Unlike `get` it can be cancelled, so it is only for a template that nobody else knows yet."""
        name = self._name(template.id, resources)
        sandbox = Sandbox("template", await self._launcher.boot(template, resources), template.id, template.workload)
        try:
            await self._launcher.network.enforce(sandbox.machine.slot, template.network)
            await sandbox.machine.vm.resume()
            await sandbox.finish_boot()
            await settle_boot(sandbox)
            await self._warm(sandbox)
            if template.built:
                timeout_s = self._settings.build_ready_timeout_s
                await launch_until_ready(sandbox, timeout_s, "RAMET_BUILD_READY_TIMEOUT_S", log)
            else:
                await start_workload(sandbox)
            lap("ready")
            manifest = await self._capturer.capture(sandbox, name, "pause", require_answer=True)
        finally:
            await asyncio.shield(sandbox.stop("it was a template's boot"))
        if template.id not in self._snapshots:
            await self._snapshots.delete(name)
            raise NotFound("The template was deleted while it booted.")
        if resources == template.resources or await self._has_room_for_a_size(template):
            self._snapshots.upload_later(name)
        await self._keep(template, name)
        return manifest

    async def _has_room_for_a_size(self, template: Manifest) -> bool:
        """No host deletes a boot from a shared store, so a rare size stays on its host once there are enough."""
        try:
            return await self._snapshots.stored_boots(self._stem(template.id)) < MAX_SIZES
        except StoreUnavailable:
            return False

    async def borrow(self, template: Manifest, twin_id: str) -> bool:
        """Give a new template the boot of one that differs from it in id alone, if that has one."""
        theirs, name = (self._name(owner, template.resources) for owner in (twin_id, template.id))
        if theirs not in self._snapshots:
            return False
        self._snapshots.add(self._snapshots.get(theirs).model_copy(update={"id": name, "parent": template.id}))
        self._snapshots.upload_later(name)
        await self._keep(template, name)
        return True

    @staticmethod
    async def _warm(sandbox: Sandbox) -> None:
        workload = sandbox.workload
        if workload.warm_command:
            arguments = ["/bin/sh", "-c", workload.warm_command]
            command = Command(arguments, workload.user, workload.environment, timeout_ms=WARM_TIMEOUT_S * 1000)
            with suppress(GuestError, TimeoutError):  # An image need not have a shell.
                await asyncio.wait_for(sandbox.guest.run_quietly(command), 2 * WARM_TIMEOUT_S)

    async def _keep(self, template: Manifest, newest: str) -> None:
        """Boots are a cache. Those for other host classes are of no use here, and rare ones must not pile up."""
        self._by_last_use.pop(newest, None)
        self._by_last_use[newest] = None
        kept = (newest, self._name(template.id, template.resources))
        others = {boot.id: boot.resources for boot in self.boots_of(template.id) if boot.id not in kept}
        usable = [
            name for name in self._by_last_use if name in others and name == self._name(template.id, others[name])
        ]
        doomed = others.keys() - usable[-(MAX_SIZES - len(kept)) :]
        held = [name for name in self._by_last_use if name in self._snapshots and name not in doomed]
        # The warm pool goes on restoring the base template's boot without asking for it.
        doomed.update(name for name in held[: -self._settings.max_template_boots] if not name.startswith(BASE_PREFIX))
        self._by_last_use = dict.fromkeys(name for name in held if name not in doomed)
        for name in doomed:
            await self._snapshots.delete(name)
