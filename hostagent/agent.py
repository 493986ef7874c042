"""What the control plane asks of one host: starting and capturing its sandboxes. It knows no HTTP."""

import asyncio
from collections import Counter
from contextlib import nullcontext

from hostagent import metrics
from hostagent.admission import Admission
from hostagent.builds.service import Builds
from hostagent.capture import Capturer
from hostagent.consoles import ConsoleLogs
from hostagent.density.reclaim import Reclaimer
from hostagent.launcher import Launcher
from hostagent.records import RunRecords
from hostagent.reporting import Reporter
from hostagent.runs import Run, Runs
from hostagent.sandbox import Sandbox
from hostagent.sharing.prefetch import Prefetcher
from hostagent.sharing.service import Sharing
from hostagent.snapshots.manifest import Manifest
from hostagent.storage import Storage
from hostagent.templates.booted import BootedTemplates
from hostagent.templates.launch import start_workload
from hostagent.templates.settle import settle, settle_boot
from hostagent.templates.warm import WarmTemplate
from hostagent.workers.crew import Crew
from ramet.blame import End
from ramet.config import Settings
from ramet.errors import Conflict, StaleEpoch
from ramet.tasks import Background, Lease
from ramet.telemetry.phases import lap
from ramet.wire import Capture, Report, SetNetwork, Start

TRIM_INTERVAL_S = 5


class HostAgent:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        launcher: Launcher,
        base_template: Manifest,
        records: RunRecords | None,
        reporter: Reporter,
        crew: Crew,
    ) -> None:
        """With `records`, sandboxes outlive the agent."""
        self.storage, self._launcher, self.settings = storage, launcher, settings
        self.base_template, self.reporter = base_template, reporter
        self._consoles = ConsoleLogs(settings.home / "logs")
        self.admission = Admission(settings)
        self._capturer = Capturer(storage, launcher)
        self.templates = BootedTemplates(storage, launcher, self._capturer, settings)
        self.warm = WarmTemplate(storage, launcher, self.templates, settings.warm_pool, reporter.note)
        shared = storage.shared
        self.sharing = Sharing(settings, shared, base_template, self.templates, self.warm) if shared else None
        self.prefetcher = Prefetcher(storage, launcher, self.templates, self.admission, reporter)
        self.builds = Builds(settings, storage, launcher, self._capturer, self.templates, self.admission)
        self.runs = Runs(storage, self._consoles, records, settings, crew)
        self._starting: set[str] = set()
        self._capturing = Counter[str]()
        self._pauses: dict[str, asyncio.Event] = {}
        self._background = Background()
        self._background.repeat("trimming caches", TRIM_INTERVAL_S, storage.trim_caches)
        self.sampler = metrics.Sampler(self.runs)
        self._reclaimer = Reclaimer(self.runs, self.admission, settings, self._background)
        self._background.repeat("watching sandboxes' use", metrics.INTERVAL_S, self._watch_use)

    async def _watch_use(self) -> None:
        await self._reclaimer.step()
        await self.sampler.sample_the_busy()

    async def start(self, sandbox_id: str, request: Start) -> None:
        """Returns once the guest takes commands. If this raises, nothing is left of the attempt."""
        self.runs.check_wanted(sandbox_id, request.epoch)
        self.builds.give_way()
        if (earlier := self.runs.running.get(sandbox_id)) and earlier.epoch < request.epoch:
            await self.runs.end(earlier, "a later run took its place", End.VM_LOST)
        if sandbox_id in self.runs.running or sandbox_id in self._starting:
            raise StaleEpoch(f"This host already holds sandbox {sandbox_id} at epoch {request.epoch} or later.")
        await self.storage.require_room()
        admitted = self.admission.admit(request.resources, len(self._starting))
        self._starting.add(sandbox_id)
        lap("admit")
        try:
            async with self.storage.snapshots.open(request.snapshot_id) as source:
                manifest = source
                boots = request.from_disk if manifest.memory else request.resumes  # A template's boot is ready made.
                boots = boots or request.bare
                if manifest.memory is None and not boots:
                    manifest = await self.templates.get(manifest, request.resources)
                lap("snapshot")
                with self._launcher.quiet.rush(), self.storage.layers.keep(manifest.layers):
                    run = await self._bring_up(sandbox_id, manifest, request, admitted, boots)
        except BaseException:
            admitted.release()
            await self.storage.collected()
            raise
        finally:
            self._starting.remove(sandbox_id)
        self.runs.hold(run)
        self.reporter.note(source)
        run.sandbox.log.add("info", "Resumed" if request.resumes else "Started")

    async def _bring_up(self, sandbox_id: str, manifest: Manifest, request: Start, admitted: Lease, boots: bool) -> Run:
        policy = manifest.network if request.network is None else request.network
        changes: dict[str, object] = {"startup": None} if request.bare else {}
        changes["envs"] = manifest.workload.envs | request.envs
        workload = manifest.workload.model_copy(update=changes)
        if boots:
            machine = await self._launcher.boot(manifest, request.resources)
        else:
            machine = await self.warm.take(manifest) or await self._launcher.restore(manifest)
        sandbox = Sandbox(sandbox_id, machine, manifest.id, workload, self.runs.crew.guest_for)
        sandbox.untold_rewind = request.rewound_to or (manifest.untold_rewind if request.resumes else None)
        run = Run(sandbox, request.epoch, request.access_token, admitted)
        try:
            await self._launcher.network.enforce(machine.slot, policy)
            sandbox.network = policy
            self.runs.watch_network(self._launcher.network, sandbox)
            lap("network")
            async with self._launcher.turns.take():
                lap("queue")
                await self.runs.prepare(run, request)
                await machine.vm.resume()
                lap("resume")
                await (sandbox.finish_boot() if boots else sandbox.finish_restore(manifest))
            if boots:
                await settle_boot(sandbox)
                await start_workload(sandbox)
            else:
                await settle(sandbox)
            lap("settle")
            self.runs.check_wanted(sandbox_id, request.epoch)
            self.runs.write_record(run)
        except BaseException:
            self._consoles.keep(sandbox_id, machine.vm.process.console)
            await sandbox.stop("it failed to start", End.NOT_STARTED)
            raise
        self.storage.squasher.consider(manifest)
        return run

    async def set_network(self, sandbox_id: str, request: SetNetwork) -> None:
        run = self.runs.find(sandbox_id, request.epoch)
        sandbox = run.sandbox
        async with sandbox.exclusive:
            sandbox.check_running()
            before, sandbox.network = sandbox.network, request.network
            try:
                # Recorded first, so that an agent that dies in between leaves the next one to enforce it.
                self.runs.write_record(run)
                await self._launcher.network.enforce(sandbox.machine.slot, request.network)
            except BaseException:
                sandbox.network = before
                self.runs.write_record(run)
                raise

    async def capture(self, sandbox_id: str, request: Capture) -> None:
        run = self.runs.find(sandbox_id, request.epoch)
        if request.snapshot_id in run.sandbox.called_off:
            raise Conflict(f"This pause of sandbox {sandbox_id} came late, and has been called off.")
        self._capturing[sandbox_id] += 1
        over = asyncio.Event()
        if request.purpose == "pause":
            self._pauses[sandbox_id] = over
        try:
            async with self.runs.crew.withheld(run.sandbox) if request.purpose == "pause" else nullcontext():
                if request.only_if_idle and not self._reclaimer.can_spare(run.sandbox):
                    raise Conflict(f"Sandbox {sandbox_id} is idle no longer.")
                await self._capture(run, request)
        finally:
            over.set()
            if self._pauses.get(sandbox_id) is over:
                del self._pauses[sandbox_id]
            self._capturing -= Counter([sandbox_id])

    def call_off_pause(self, sandbox_id: str, epoch: int, snapshot_id: str) -> None:
        """If this returns, that pause has not taken place and never will. Repeatable."""
        sandbox = self.runs.find(sandbox_id, epoch).sandbox
        if sandbox_id in self._pauses:
            raise Conflict(f"A pause of sandbox {sandbox_id} is under way.")
        sandbox.called_off.add(snapshot_id)

    async def wait_for_pause(self, sandbox_id: str) -> None:
        """Returns once no pause of the sandbox is under way, whether that succeeded or not."""
        if over := self._pauses.get(sandbox_id):
            await over.wait()

    async def _capture(self, run: Run, request: Capture) -> None:
        snapshots = self.storage.snapshots
        arguments = (run.sandbox, request.snapshot_id, request.purpose)
        # A Ramet that is stopping would rather keep a sandbox on its own disk than wait for the store.
        is_stopping = request.end == End.SET_ASIDE and not request.only_if_idle
        stored = self.settings.durable_pauses and not is_stopping
        if request.memory:
            manifest = await self._capturer.capture(
                *arguments, require_answer=request.require_answer, end=request.end, stored=stored
            )
        else:
            manifest = await self._capturer.capture_disk(*arguments, request.end, stored=stored)
        run.sandbox.log.add("info", f"Captured for a {request.purpose}")
        if request.purpose == "pause":
            self.runs.note_pause(run, manifest.id)
            await self.runs.end(run, "it is paused", request.end)
            snapshots.upload_later(manifest.id)
        elif request.purpose == "snapshot":
            try:
                await snapshots.upload(manifest.id)
                lap("upload")
            except BaseException:
                await snapshots.delete(manifest.id)
                await self.storage.collected()
                raise
        self.reporter.note(manifest)
        if manifest.memory:
            self.storage.memory.prepare(manifest.memory.layers, manifest.resources.memory_mb)

    async def delete_snapshot(self, snapshot_id: str) -> None:
        """Repeatable."""
        self.reporter.forget(snapshot_id)
        if snapshot_id == self.warm.template_id:
            await self.warm.close()
        for boot in self.templates.boots_of(snapshot_id):
            await self.storage.snapshots.delete(boot.id)
        await self.storage.snapshots.erase(snapshot_id)
        await self.storage.collected()

    def report(self) -> Report:
        running = {name: run.epoch for name, run in self.runs.running.items()}
        facts = self.reporter.facts(self.admission)
        holds = tuple(dict.fromkeys([*facts.holds, *self.prefetcher.ready()]))
        return Report(
            running=running,
            ended=self.runs.ended,
            busy=[*self._starting, *self._capturing],
            facts=facts.model_copy(update={"holds": holds}),
            leaving=self.runs.departure.notice,
            shortage=self._reclaimer.shortage(),
            journal_end=self.runs.journal.end,
        )

    async def close(self) -> None:
        await self.prefetcher.close()
        if self.sharing:
            await self.sharing.close()
        await self.builds.close()
        await self.runs.close()
        await self._background.close()
        await self.warm.close()
        await self._launcher.berths.close()
