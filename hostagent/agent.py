"""The sandboxes of one host: starting, capturing and ending them. It knows no HTTP."""

import asyncio
from dataclasses import dataclass

import structlog

from hostagent.admission import Admission
from hostagent.capture import Capturer
from hostagent.machine import Launcher
from hostagent.pool import WarmPool
from hostagent.sandbox import Sandbox
from hostagent.snapshots.layers import Lease
from hostagent.snapshots.manifest import Manifest
from hostagent.storage import Storage
from hostagent.templates.booted import BootedTemplates
from ramet.config import Settings
from ramet.errors import SandboxGone, StaleEpoch
from ramet.tasks import Background
from ramet.wire import Capture, Ended, Report, Start

log = structlog.get_logger()

REMEMBERED_ENDS = 1024
TRIM_INTERVAL_S = 5
# The SDK's own words for this, which programs match on.
KILLED = "it was killed or reached its end of life"


@dataclass(frozen=True)
class Run:
    sandbox: Sandbox
    epoch: int
    access_token: str
    admitted: Lease


class HostAgent:
    def __init__(self, settings: Settings, storage: Storage, launcher: Launcher) -> None:
        self.storage, self._launcher, self._settings = storage, launcher, settings
        self._admission = Admission(settings)
        self._capturer = Capturer(storage, launcher)
        self.templates = BootedTemplates(storage, launcher, self._capturer)
        self._runs: dict[str, Run] = {}
        self._starting: set[str] = set()
        self._ended: dict[str, Ended] = {}
        self._pools: dict[str, WarmPool] = {}
        self._background = Background()
        self._background.repeat("trimming caches", TRIM_INTERVAL_S, storage.trim_caches)

    async def keep_warm(self, template_id: str) -> None:
        """Boot a template at its own size if that was never done, and keep machines ready for it."""
        template = self.storage.snapshots.get(template_id)
        booted = await self.templates.get(template, template.resources)
        assert booted.memory is not None
        self.storage.memory.prepare(booted.memory.layers, booted.resources.memory_mb, always=True)
        self._pools[booted.id] = WarmPool(self._launcher, booted, self._settings.warm_pool)
        # Opened here so that the first create finds the file made, even with no pool.
        async with self.storage.memory.open(booted.memory.layers, booted.resources.memory_mb):
            await self._pools[booted.id].fill()

    def find(self, sandbox_id: str) -> Run:
        if sandbox_id not in self._runs:
            ended = self._ended.get(sandbox_id)
            raise SandboxGone(ended.reason if ended else "it is not running")
        return self._runs[sandbox_id]

    async def start(self, sandbox_id: str, request: Start) -> None:
        """Returns once the guest takes commands. If this raises, nothing is left of the attempt."""
        if (earlier := self._runs.get(sandbox_id)) and earlier.epoch < request.epoch:
            await self._end(earlier, "a later run took its place")
        if sandbox_id in self._runs or sandbox_id in self._starting:
            raise StaleEpoch(f"This host already holds sandbox {sandbox_id} at epoch {request.epoch} or later.")
        await self.storage.require_room()
        manifest = self.storage.snapshots.get(request.snapshot_id)
        admitted = self._admission.admit(request.resources, len(self._starting))
        self._starting.add(sandbox_id)
        try:
            with self.storage.layers.keep(manifest.layers):
                sandbox = await self._bring_up(sandbox_id, manifest, request)
        except BaseException:
            admitted.release()
            await self.storage.collected()
            raise
        finally:
            self._starting.remove(sandbox_id)
        run = self._runs[sandbox_id] = Run(sandbox, request.epoch, request.access_token, admitted)
        self._ended.pop(sandbox_id, None)
        sandbox.on_death = lambda: self._died(run)
        if sandbox.gone:
            self._died(run)

    async def _bring_up(self, sandbox_id: str, manifest: Manifest, request: Start) -> Sandbox:
        workload = manifest.workload.model_copy(update={"envs": manifest.workload.envs | request.envs})
        boots = request.from_disk and manifest.memory is not None  # A template's boot is ready made.
        if boots:
            machine = await self._launcher.boot(manifest, request.resources)
        else:
            if manifest.memory is None:
                manifest = await self.templates.get(manifest, request.resources)
            pool = self._pools.get(manifest.id)
            machine = (await pool.take() if pool else None) or await self._launcher.restore(manifest)
        sandbox = Sandbox(sandbox_id, machine, manifest.id, workload)
        try:
            await machine.vm.resume()
            await (sandbox.finish_boot() if boots else sandbox.finish_restore(manifest))
        except BaseException:
            await sandbox.stop("it failed to start")
            raise
        self.storage.squasher.consider(manifest)
        return sandbox

    async def capture(self, sandbox_id: str, request: Capture) -> None:
        run = self.find(sandbox_id)
        if run.epoch != request.epoch:
            raise StaleEpoch(f"This host holds sandbox {sandbox_id} at epoch {run.epoch}, not {request.epoch}.")
        snapshots = self.storage.snapshots
        manifest = await self._capturer.capture(
            run.sandbox, request.snapshot_id, request.purpose, require_answer=request.require_answer
        )
        if request.purpose == "pause":
            await self._end(run, "it is paused")
            snapshots.upload_later(manifest.id)
        elif request.purpose == "snapshot":
            try:
                await snapshots.upload(manifest.id)
            except BaseException:
                await self.delete_snapshot(manifest.id)
                raise
        assert manifest.memory is not None
        self.storage.memory.prepare(manifest.memory.layers, manifest.resources.memory_mb)

    async def stop(self, sandbox_id: str, epoch: int) -> None:
        """End the sandbox's run if it is of this epoch or an earlier one. Repeatable."""
        run = self._runs.get(sandbox_id)
        if run and run.epoch <= epoch:
            await self._end(run, KILLED)
        elif run is None and sandbox_id in self._ended:
            self._ended[sandbox_id] = Ended(epoch=epoch, reason=KILLED)

    def _died(self, run: Run) -> None:
        log.warning("a sandbox died", sandbox=run.sandbox.id, reason=str(run.sandbox.gone))
        self._background.start("clearing up after a sandbox", self._end(run, "it died"))

    async def _end(self, run: Run, reason: str) -> None:
        sandbox = run.sandbox
        with run.admitted:
            await sandbox.stop(reason)
        if self._runs.get(sandbox.id) is run:
            del self._runs[sandbox.id]
            self._ended[sandbox.id] = Ended(epoch=run.epoch, reason=str(sandbox.gone))
            if len(self._ended) > REMEMBERED_ENDS:
                del self._ended[next(iter(self._ended))]
        await self.storage.collected()

    async def delete_snapshot(self, snapshot_id: str) -> None:
        """Repeatable."""
        boots = self.templates.boots_of(snapshot_id)
        for name in [*(boot.id for boot in boots), snapshot_id]:
            if name in self._pools:
                await self._pools.pop(name).close()
            await self.storage.snapshots.delete(name)
        await self.storage.collected()

    def report(self) -> Report:
        return Report(running={name: run.epoch for name, run in self._runs.items()}, ended=self._ended)

    async def close(self) -> None:
        await asyncio.gather(*(self._end(run, "Ramet was stopped") for run in list(self._runs.values())))
        await self._background.close()
        for pool in self._pools.values():
            await pool.close()
