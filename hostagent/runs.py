"""The sandboxes that run on this host: finding them, ending them, and passing them from one agent to the next."""

import asyncio
from dataclasses import dataclass
from functools import partial

import structlog

from hostagent.admission import Admission
from hostagent.audit.journal import Journal
from hostagent.consoles import ConsoleLogs
from hostagent.history import History
from hostagent.launcher import Launcher
from hostagent.moves.departure import Departure
from hostagent.moves.leases import Leases
from hostagent.network.base import Network
from hostagent.network.messages import Denial
from hostagent.records import RunRecord, RunRecords
from hostagent.sandbox import Sandbox, rewind_to
from hostagent.storage import Storage
from hostagent.workers.crew import Crew
from ramet.blame import Blame, End
from ramet.config import Settings
from ramet.errors import Busy, SandboxGone, SetupError, StaleEpoch, explain
from ramet.tasks import Background, Lease, log_failure
from ramet.telemetry.phases import lap
from ramet.wire import Ended, Pause, Start

log = structlog.get_logger()

REMEMBERED_ENDS = 1024
REMEMBERED_STOPS = 16384
REMEMBERED_PAUSES = 16384
REMEMBERED_HISTORIES = 256
QUOTA_INTERVAL_S = 1
REJOIN_PATIENCE_S = 10
PARTING_POLL_S = 0.02
# The SDK's own words for this, which programs match on.
KILLED = "it was killed or reached its end of life"
REPLACED = "its host was cut off, and it was restarted on another from its last checkpoint"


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
            leased=sandbox.guard is not None,
            untold_rewind=sandbox.untold_rewind,
        )


class Runs:
    def __init__(
        self, storage: Storage, consoles: ConsoleLogs, records: RunRecords | None, settings: Settings, crew: Crew
    ) -> None:
        """With `records`, sandboxes outlive the agent."""
        self._storage, self._consoles, self._records = storage, consoles, records
        self.crew, self.journal = crew, Journal(settings.home / "journal", settings.audit_spool_mb << 20)
        crew.on_entry = self.journal.add
        self.running: dict[str, Run] = {}
        self.ended: dict[str, Ended] = {}
        self.pauses: dict[str, Pause] = {}
        """For a database that has forgotten them."""
        self._histories: dict[str, History] = {}
        """Of sandboxes that were paused or ended lately."""
        self._stopped: dict[str, int] = {}
        """The highest epoch that was told to stop, which a start that comes late must not bring back."""
        self._background = Background()
        self.leases = Leases(settings.home / "host", self._background)
        self.departure = Departure(settings, self._background)
        self._background.repeat("checking disk quotas", QUOTA_INTERVAL_S, self._enforce_quotas)

    def find(self, sandbox_id: str, epoch: int | None = None) -> Run:
        run = self.running.get(sandbox_id)
        if run is None:
            ended = self.ended.get(sandbox_id)
            raise SandboxGone(ended.reason, ended.end) if ended else SandboxGone("it is not running")
        if epoch not in (None, run.epoch):
            raise StaleEpoch(f"This host holds sandbox {sandbox_id} at epoch {run.epoch}, not {epoch}.")
        return run

    def history(self, sandbox_id: str) -> History:
        run = self.running.get(sandbox_id)
        return run.sandbox.history if run else self._histories.get(sandbox_id) or History()

    def check_wanted(self, sandbox_id: str, epoch: int) -> None:
        if epoch <= self._stopped.get(sandbox_id, 0):
            raise StaleEpoch(f"This host was told to stop sandbox {sandbox_id} at epoch {epoch} or later.")

    async def prepare(self, run: Run, request: Start) -> None:
        """The last step before a new run's VM is let run."""
        if request.leased:
            await self.leases.take(run.sandbox, run.epoch)
        self.check_wanted(run.sandbox.id, run.epoch)

    def hold(self, run: Run) -> None:
        """Take charge of a run whose record has been written."""
        sandbox = run.sandbox
        self.running[sandbox.id] = run
        self.ended.pop(sandbox.id, None)
        self.pauses.pop(sandbox.id, None)
        sandbox.history = self._histories.pop(sandbox.id, sandbox.history)
        sandbox.machine.on_change = lambda: self._changed(run)
        sandbox.on_death = lambda: self._died(run)
        sandbox.trail.write = partial(self.journal.add, sandbox.id)
        if sandbox.untold_rewind is not None:
            sandbox.log.add("error", SandboxGone(f"Lost, and {rewind_to(sandbox.untold_rewind)}", End.REWOUND).tagged)
        if sandbox.gone:
            self._died(run)
        self.crew.offer(sandbox, run.access_token)

    def watch_network(self, network: Network, sandbox: Sandbox) -> None:
        """The watch outlasts the run, so it holds on to nothing of it."""
        add, sandbox_id = self.journal.add, sandbox.id

        def note(denial: Denial) -> None:
            detail = denial.model_dump(include={"protocol", "destination", "count"})
            add(sandbox_id, (denial.at, "connection_denied", None, detail))

        network.watch(sandbox.machine.slot, note)

    def _changed(self, run: Run) -> None:
        self.write_record(run)
        self.crew.offer(run.sandbox, run.access_token)

    def write_record(self, run: Run) -> None:
        if self._records and not run.sandbox.gone:
            self._records.write(run.record())

    async def adopt(self, records: list[RunRecord], launcher: Launcher, admission: Admission) -> list[RunRecord]:
        """Take over the sandboxes that the last agent left running. Returns those that have ended since."""
        rejoining, ended = [], []
        for record in records:
            try:
                machine = await launcher.adopt(record.machine, record.network)
            except SandboxGone as gone:
                ended.append(record)
                # For want of a witness one with checkpoints counts as lost, and so comes back.
                self._note_end(record.id, record.epoch, SandboxGone(str(gone), End.VM_LOST) if record.leased else gone)
                continue
            except Exception as error:
                # Going on would reclaim a VM that may be in perfect health.
                raise SetupError(
                    f"Cannot adopt sandbox {record.id}, which is left running: {str(explain(error)).rstrip('.')}. "
                    f"Mend that, or give the sandbox up with `kill -9 {record.machine.pid}`."
                ) from error
            sandbox = Sandbox(record.id, machine, record.origin, record.workload, self.crew.guest_for)
            sandbox.network, sandbox.untold_rewind = record.network, record.untold_rewind
            self.watch_network(launcher.network, sandbox)
            if record.leased:
                await self.leases.enforce(sandbox, record.epoch)
            self.hold(Run(sandbox, record.epoch, record.access_token, admission.count(machine.resources)))
            rejoin = self._background.start("rejoining a sandbox", sandbox.rejoin())
            if not machine.vm.process.is_stopped:  # That one waits for a lease, which comes only once we serve.
                rejoining.append(rejoin)
        if rejoining:
            await asyncio.wait(rejoining, timeout=REJOIN_PATIENCE_S)
            log.info("adopted running sandboxes", count=len(rejoining))
        return ended

    async def kill(self, sandbox_id: str, epoch: int, end: End = End.KILLED) -> None:
        """End the sandbox's run if it is of this epoch or an earlier one. Repeatable."""
        self._stopped[sandbox_id] = max(epoch, self._stopped.pop(sandbox_id, 0))
        if len(self._stopped) > REMEMBERED_STOPS:
            del self._stopped[next(iter(self._stopped))]
        run = self.running.get(sandbox_id)
        if run and run.epoch <= epoch:
            # A sandbox that runs again elsewhere has no end on record.
            if run.sandbox.guard and end in (End.REWOUND, End.UNKNOWN):
                await self.end(run, REPLACED, End.REWOUND)
            else:
                await self.end(run, KILLED, end)
        elif run is None and sandbox_id in self.ended:
            self.ended[sandbox_id] = Ended(epoch=epoch, reason=KILLED, end=end)

    async def _enforce_quotas(self) -> None:
        for run in list(self.running.values()):
            if excess := run.sandbox.machine.root.disk.over_quota():
                run.sandbox.die(SandboxGone(excess, End.OVER_QUOTA))

    def _died(self, run: Run) -> None:
        console = self._consoles.keep(run.sandbox.id, run.sandbox.machine.vm.process.console)
        log.warning("a sandbox died", sandbox=run.sandbox.id, reason=str(run.sandbox.gone), console=str(console))
        self._background.start("clearing up after a sandbox", self.end(run, "it died", End.UNKNOWN))

    async def end(self, run: Run, reason: str, end: End) -> None:
        """Repeatable. It does not fail: a pause that did would be undone, with its VM already gone."""
        sandbox = run.sandbox
        if self._records and self.running.get(sandbox.id) is run:
            # First, so that a crash from here on leaves a VM that the next agent reclaims.
            self._records.remove(sandbox.id)
        with run.admitted:
            try:
                await sandbox.stop(reason, end)
            except Exception as error:
                log_failure("clearing up after a sandbox", error, sandbox=sandbox.id)
        lap("destroy")
        if self.running.get(sandbox.id) is run:
            del self.running[sandbox.id]
            gone = sandbox.gone or SandboxGone(reason, end)
            self._note_end(sandbox.id, run.epoch, gone)
            sandbox.log.add("info" if gone.blame == Blame.WORKLOAD else "error", f"Stopped: {gone.tagged}")
            self._histories[sandbox.id] = sandbox.history
            if len(self._histories) > REMEMBERED_HISTORIES:
                del self._histories[next(iter(self._histories))]
        await self._storage.collected()
        lap("collect")

    def note_pause(self, run: Run, snapshot_id: str) -> None:
        self.pauses.pop(run.sandbox.id, None)
        self.pauses[run.sandbox.id] = Pause(epoch=run.epoch, snapshot_id=snapshot_id)
        if len(self.pauses) > REMEMBERED_PAUSES:
            del self.pauses[next(iter(self.pauses))]

    def _note_end(self, sandbox_id: str, epoch: int, gone: SandboxGone) -> None:
        self.ended[sandbox_id] = Ended(epoch=epoch, reason=str(gone), end=gone.end)
        if len(self.ended) > REMEMBERED_ENDS:
            del self.ended[next(iter(self.ended))]

    async def _part_with(self, run: Run) -> None:
        if self._records is None:
            await self.end(run, "Ramet was stopped", End.HOST_LOST)
            return
        sandbox = run.sandbox
        # A capture is waited for, unless it waits in turn for a VM that stands still.
        while sandbox.exclusive.locked() and not sandbox.machine.vm.process.is_stopped:
            await asyncio.sleep(PARTING_POLL_S)
        sandbox.on_death = None
        sandbox.guest.close(Busy("The sandbox's host agent is restarting. The sandbox runs on."))

    async def close(self) -> None:
        """Leave the sandboxes running for the next agent, or else end them."""
        await asyncio.gather(*map(self._part_with, list(self.running.values())))
        await self._background.close()
        self.leases.close()
        await self.crew.hear_out()
