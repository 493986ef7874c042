"""The VM in which a build's steps run. It is booted when a step needs it, and serves as many in a row as it can.

It has no record and is in no report, so nobody takes it for a sandbox, and the next agent reclaims it after a crash.
"""

import asyncio
import math
import time
from contextlib import AsyncExitStack

from hostagent.admission import Admission
from hostagent.builds.cache import Stage
from hostagent.builds.job import Job
from hostagent.launcher import Launcher
from hostagent.sandbox import Sandbox
from hostagent.snapshots.manifest import Manifest
from hostagent.templates.settle import settle_boot
from hostagent.templates.shell import read_bytes
from ramet.config import Settings
from ramet.errors import NoCapacity
from ramet.files import MIB
from ramet.tasks import Lease
from ramet.wire import Resources

CAPACITY_RETRY_S = 0.5
# So that the next small step does not need the disk grown, and the VM booted, all over again.
GROWTH_MARGIN_MB = 2048
# Of what is added to a disk, ext4 takes some for its tables, and leaves a last group unused if that is small.
OVERHEAD, OVERHEAD_MB = 1.04, 256


def enlarged(disk_mb: int, free_mb: int, wanted_mb: int, settings: Settings) -> int:
    """The size at which a disk has `wanted_mb` free, as far as that is allowed."""
    if free_mb >= wanted_mb:
        return disk_mb
    needed_mb = disk_mb + math.ceil((wanted_mb - free_mb) * OVERHEAD) + OVERHEAD_MB
    return max(disk_mb, min(needed_mb, settings.max_disk_mb))


async def free_mb(sandbox: Sandbox) -> int:
    metrics = await sandbox.guest.metrics()
    return max(0, metrics.disk_total - metrics.disk_used) // MIB


async def has_processes(sandbox: Sandbox) -> bool:
    return b"populated 0" not in (await read_bytes(sandbox.guest, "/sys/fs/cgroup/workload/cgroup.events") or b"")


class Workshop:
    def __init__(
        self, settings: Settings, launcher: Launcher, admission: Admission, job: Job, cpu_count: int, memory_mb: int
    ) -> None:
        self._settings, self._launcher, self._admission, self._job = settings, launcher, admission, job
        self._cpu_count, self._memory_mb = cpu_count, memory_mb
        self._sandbox: Sandbox | None = None
        self._undo = AsyncExitStack()

    def resources(self, disk_mb: int) -> Resources:
        return Resources(cpu_count=self._cpu_count, memory_mb=self._memory_mb, disk_mb=disk_mb)

    async def admit(self, resources: Resources) -> Lease:
        """Unlike a create, a build can wait for room."""
        deadline, told = time.monotonic() + self._settings.build_capacity_wait_s, False
        while True:
            try:
                return self._admission.admit(resources, 0)
            except NoCapacity as refusal:
                if time.monotonic() >= deadline or resources.memory_mb > self._admission.total_mb:
                    raise
                if not told:
                    self._job.log(f"Waiting for room, for up to RAMET_BUILD_CAPACITY_WAIT_S. {refusal}", "warn")
                told = True
            await asyncio.sleep(CAPACITY_RETRY_S)

    def is_at(self, stage: Stage) -> bool:
        return bool(self._sandbox and self._sandbox.machine.root.lowers[-1].id == stage.manifest.disk.layers[-1].id)

    async def _boot(self, manifest: Manifest, disk_mb: int) -> Sandbox:
        await self.close()
        resources = self.resources(disk_mb)
        self._undo.enter_context(await self.admit(resources))
        sandbox = Sandbox("template", await self._launcher.boot(manifest, resources), manifest.id, manifest.workload)
        self._undo.push_async_callback(sandbox.stop, "it was a build's")
        await self._launcher.network.enforce(sandbox.machine.slot, sandbox.network)
        await sandbox.machine.vm.resume()
        await sandbox.finish_boot()
        await settle_boot(sandbox)
        self._sandbox = sandbox
        return sandbox

    async def open(self, stage: Stage, room_mb: int) -> Sandbox:
        """A running VM on the stage's disk, with `room_mb` free unless that would cost it its processes."""
        manifest, sandbox = stage.manifest, self._sandbox if self.is_at(stage) else None
        if sandbox and stage.has_processes:
            return sandbox
        # A running VM's chain only grows, and the stage's may have been squashed.
        if sandbox is None or len(sandbox.machine.root.lowers) > len(manifest.disk.layers):
            sandbox = await self._boot(manifest, manifest.resources.disk_mb)
        disk_mb, free = sandbox.machine.resources.disk_mb, await free_mb(sandbox)
        larger_mb = enlarged(disk_mb, free, room_mb + GROWTH_MARGIN_MB, self._settings)
        if free < room_mb and larger_mb > disk_mb:
            self._job.log(f"Growing the disk to {larger_mb} MiB.")
            sandbox = await self._boot(manifest, larger_mb)
        return sandbox

    async def close(self) -> None:
        """Repeatable."""
        self._sandbox = None
        closing = asyncio.ensure_future(self._undo.pop_all().aclose())
        try:
            await asyncio.shield(closing)
        finally:
            await asyncio.wait([closing])
