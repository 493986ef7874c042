"""The sandboxes of one host: starting, capturing and ending them. It knows no HTTP."""

import asyncio
from collections import Counter
from dataclasses import dataclass

import structlog

from hostagent.admission import Admission
from hostagent.capture import Capturer
from hostagent.consoles import ConsoleLogs
from hostagent.launcher import Launcher
from hostagent.pool import WarmPool
from hostagent.records import RunRecord, RunRecords
from hostagent.sandbox import Sandbox
from hostagent.snapshots.layers import Lease
from hostagent.snapshots.manifest import Manifest
from hostagent.storage import Storage
from hostagent.templates.booted import BootedTemplates
from ramet.config import Settings
from ramet.errors import Busy, SandboxGone, SetupError, StaleEpoch, explain
from ramet.tasks import Background
from ramet.wire import Capture, Ended, Report, SetNetwork, Start

log = structlog.get_logger()

REMEMBERED_ENDS = 1024
TRIM_INTERVAL_S = 5
QUOTA_INTERVAL_S = 1
REJOIN_PATIENCE_S = 10
# The SDK's own words for this, which programs match on.
KILLED = "it was killed or reached its end of life"


@dataclass(frozen=True)
class Run:
    sandbox: Sandbox
    epoch: int
    access_token: str
    admitted: Lease

    def record(self) -> RunRecord:
        sandbox = self.sandbox
        return RunRecord(
            id=sandbox.id,
            epoch=self.epoch,
            access_token=self.access_token,
            origin=sandbox.origin,
            workload=sandbox.workload,
            network=sandbox.network,
            machine=sandbox.machine.record(),
        )


class HostAgent:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        launcher: Launcher,
        base_template: Manifest,
        records: RunRecords | None,
    ) -> None:
        """With `records`, sandboxes outlive the agent."""
        self.storage, self._launcher, self._settings = storage, launcher, settings
        self.base_template, self._records = base_template, records
        self._consoles = ConsoleLogs(settings.home / "logs")
        self._admission = Admission(settings)
        self._capturer = Capturer(storage, launcher)
        self.templates = BootedTemplates(storage, launcher, self._capturer)
        self._runs: dict[str, Run] = {}
        self._starting: set[str] = set()
        self._capturing = Counter[str]()
        self._ended: dict[str, Ended] = {}
        self._pools: dict[str, WarmPool] = {}
        self._background = Background()
        self._background.repeat("trimming caches", TRIM_INTERVAL_S, storage.trim_caches)
        self._background.repeat("checking disk quotas", QUOTA_INTERVAL_S, self._enforce_quotas)

    async def adopt(self, records: list[RunRecord]) -> list[RunRecord]:
        """Take over the sandboxes that the last agent left running. Returns those that have ended since."""
        rejoining, ended = [], []
        for record in records:
            try:
                machine = await self._launcher.adopt(record.machine, record.network)
            except SandboxGone as gone:
                ended.append(record)
                self._note_end(record.id, record.epoch, str(gone))
                continue
            except Exception as error:
                # Going on would reclaim a VM that may be in perfect health.
                raise SetupError(
                    f"Cannot adopt sandbox {record.id}, which is left running: {str(explain(error)).rstrip('.')}. "
                    f"Mend that, or give the sandbox up with `kill -9 {record.machine.pid}`."
                ) from error
            sandbox = Sandbox(record.id, machine, record.origin, record.workload)
            sandbox.network = record.network
            self._hold(Run(sandbox, record.epoch, record.access_token, self._admission.count(machine.resources)))
            rejoining.append(self._background.start("rejoining a sandbox", sandbox.rejoin()))
        if rejoining:
            await asyncio.wait(rejoining, timeout=REJOIN_PATIENCE_S)
            log.info("adopted running sandboxes", count=len(rejoining))
        return ended

    def _hold(self, run: Run) -> None:
        sandbox = run.sandbox
        self._runs[sandbox.id] = run
        self._ended.pop(sandbox.id, None)
        sandbox.machine.on_change = lambda: self._write_record(run)
        sandbox.on_death = lambda: self._died(run)
        if sandbox.gone:
            self._died(run)

    def _write_record(self, run: Run) -> None:
        if self._records and not run.sandbox.gone:
            self._records.write(run.record())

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
                run = await self._bring_up(sandbox_id, manifest, request, admitted)
        except BaseException:
            admitted.release()
            await self.storage.collected()
            raise
        finally:
            self._starting.remove(sandbox_id)
        self._hold(run)

    async def _bring_up(self, sandbox_id: str, manifest: Manifest, request: Start, admitted: Lease) -> Run:
        policy = manifest.network if request.network is None else request.network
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
        run = Run(sandbox, request.epoch, request.access_token, admitted)
        try:
            await self._launcher.network.enforce(machine.slot, policy)
            sandbox.network = policy
            await machine.vm.resume()
            await (sandbox.finish_boot() if boots else sandbox.finish_restore(manifest))
            self._write_record(run)
        except BaseException:
            self._consoles.keep(sandbox_id, machine.vm.process.console)
            await sandbox.stop("it failed to start")
            raise
        self.storage.squasher.consider(manifest)
        return run

    def _find_at(self, sandbox_id: str, epoch: int) -> Run:
        run = self.find(sandbox_id)
        if run.epoch != epoch:
            raise StaleEpoch(f"This host holds sandbox {sandbox_id} at epoch {run.epoch}, not {epoch}.")
        return run

    async def set_network(self, sandbox_id: str, request: SetNetwork) -> None:
        run = self._find_at(sandbox_id, request.epoch)
        sandbox = run.sandbox
        async with sandbox.exclusive:
            sandbox.check_running()
            before, sandbox.network = sandbox.network, request.network
            try:
                # Recorded first, so that an agent that dies in between leaves the next one to enforce it.
                self._write_record(run)
                await self._launcher.network.enforce(sandbox.machine.slot, request.network)
            except BaseException:
                sandbox.network = before
                self._write_record(run)
                raise

    async def capture(self, sandbox_id: str, request: Capture) -> None:
        run = self._find_at(sandbox_id, request.epoch)
        self._capturing[sandbox_id] += 1
        try:
            await self._capture(run, request)
        finally:
            self._capturing -= Counter([sandbox_id])

    async def _capture(self, run: Run, request: Capture) -> None:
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

    async def _enforce_quotas(self) -> None:
        for run in list(self._runs.values()):
            if excess := run.sandbox.machine.root.disk.over_quota():
                run.sandbox.die(SandboxGone(excess))

    def _died(self, run: Run) -> None:
        console = self._consoles.keep(run.sandbox.id, run.sandbox.machine.vm.process.console)
        log.warning("a sandbox died", sandbox=run.sandbox.id, reason=str(run.sandbox.gone), console=str(console))
        self._background.start("clearing up after a sandbox", self._end(run, "it died"))

    async def _end(self, run: Run, reason: str) -> None:
        sandbox = run.sandbox
        if self._records and self._runs.get(sandbox.id) is run:
            # First, so that a crash from here on leaves a VM that the next agent reclaims.
            self._records.remove(sandbox.id)
        with run.admitted:
            await sandbox.stop(reason)
        if self._runs.get(sandbox.id) is run:
            del self._runs[sandbox.id]
            self._note_end(sandbox.id, run.epoch, str(sandbox.gone))
        await self.storage.collected()

    def _note_end(self, sandbox_id: str, epoch: int, reason: str) -> None:
        self._ended[sandbox_id] = Ended(epoch=epoch, reason=reason)
        if len(self._ended) > REMEMBERED_ENDS:
            del self._ended[next(iter(self._ended))]

    async def delete_snapshot(self, snapshot_id: str) -> None:
        """Repeatable."""
        boots = self.templates.boots_of(snapshot_id)
        for name in [*(boot.id for boot in boots), snapshot_id]:
            if name in self._pools:
                await self._pools.pop(name).close()
            await self.storage.snapshots.delete(name)
        await self.storage.collected()

    def report(self) -> Report:
        running = {name: run.epoch for name, run in self._runs.items()}
        return Report(running=running, ended=self._ended, busy=[*self._starting, *self._capturing])

    async def _let_go(self, run: Run) -> None:
        """Leave a sandbox running for the next agent."""
        async with run.sandbox.exclusive:
            run.sandbox.on_death = None
            run.sandbox.guest.close(Busy("The sandbox's host agent is restarting. The sandbox runs on."))

    async def close(self) -> None:
        runs = list(self._runs.values())
        await asyncio.gather(
            *(self._let_go(run) if self._records else self._end(run, "Ramet was stopped") for run in runs)
        )
        await self._background.close()
        for pool in self._pools.values():
            await pool.close()
        await self._launcher.berths.close()
