"""Brings the database and one host back into agreement, after a crash of either and as time passes.

Only a report counts as evidence. While the host gives none, no sandbox is judged. Every change is a compare-and-set,
so no harm is done if two replicas watch a host for a moment.
"""

from dataclasses import replace

import structlog

from controlplane import pausing
from controlplane.db import hosts, sandboxes
from controlplane.db.database import now
from controlplane.db.hosts import ON_A_HOST, Expected
from controlplane.db.sandbox_row import SandboxRow
from controlplane.fleet import catching_up
from controlplane.hosts import Host
from controlplane.plane import Plane
from controlplane.policies import resend
from controlplane.states import State
from ramet.blame import End
from ramet.wire import Abilities, Ended, HostFacts, Report

log = structlog.get_logger()


def _is_unchanged(row: SandboxRow, seen: Expected, host_id: str) -> bool:
    now_is = (row.host_id, row.state, row.epoch, row.next_snapshot_id, row.worker_id)
    return now_is == (host_id, seen.state, seen.epoch, seen.next_snapshot_id, seen.worker_id)


def _abilities(facts: HostFacts | None) -> object:
    return facts and facts.model_dump(include=set(Abilities.model_fields))


class Watch:
    """One visit to a host."""

    def __init__(self, plane: Plane, host: Host) -> None:
        self._plane, self._host, self._run, self._read = plane, host, plane.database.run, plane.database.read
        self._ends: dict[str, Ended] | None = None

    async def reconcile(self) -> None:
        # Rows are read before the report to judge rows, and after it to judge VMs, so that neither side is blamed
        # for what merely happened in between.
        plane, host = self._plane, self._host
        busy_before = set(plane.busy)
        rows = await self._read(hosts.expected_on, host.id)
        report = await (host.brief_report() if plane.fleet.is_cluster else host.report())
        await self._stop_strays({row.id: row.epoch for row in rows}, report)
        await self._note(report)
        # The agent carries on with a start or a pause even if the control plane that asked for it is gone.
        spared = busy_before.union(report.busy)
        for row in rows:
            is_anothers = row.state != State.RUNNING and not row.is_abandoned and row.worker_id != plane.id
            if not is_anothers and row.id not in spared and (did := await self._mend(row, report)):
                log.info(did, sandbox=row.id, host=host.id)
        for hook in plane.fleet.on_report:
            await hook(host, report)
        for row in rows:
            if row.network_unconfirmed and row.state == State.RUNNING:
                await resend(plane, row.id)

    async def _note(self, report: Report) -> None:
        fleet, name = self._plane.fleet, self._host.id
        if name in fleet.members and fleet.members[name].leaving != report.leaving:
            await self._run(hosts.set_leaving, name, report.leaving)
        if member := fleet.members.get(name):
            # For `ramet upgrade check`. In a cluster the roster keeps them.
            if not fleet.is_cluster and report.facts and _abilities(report.facts) != _abilities(member.facts):
                await self._plane.database.run_unsynced(hosts.record, (), now(), {name: report.facts})
            seen_at = member.seen_at if fleet.is_cluster else now()
            fleet.members[name] = replace(member, facts=report.facts, leaving=report.leaving, seen_at=seen_at)

    async def _stop_strays(self, expected: dict[str, int], report: Report) -> None:
        for sandbox_id, epoch in report.running.items():
            if expected.get(sandbox_id) == epoch:
                continue
            row = await self._read(sandboxes.get, sandbox_id)
            if row and catching_up.is_behind(row, epoch):
                await catching_up.keep_run(self._plane, self._host, sandbox_id, epoch)
            elif row is None or row.state not in ON_A_HOST or (row.host_id, row.epoch) != (self._host.id, epoch):
                await self._host.stop(sandbox_id, epoch, row.end if row else End.UNKNOWN)

    async def _mend(self, seen: Expected, report: Report) -> str | None:
        runs = report.running.get(seen.id) == seen.epoch
        if seen.state == State.RUNNING and runs:
            return None
        row = await self._read(sandboxes.get, seen.id)
        if row is None or not _is_unchanged(row, seen, self._host.id) or row.id in self._plane.busy:
            return None
        if row.state == State.RESUMING:
            # Stopped first: once the row is paused, it may be resumed on another host.
            await self._host.stop(row.id, row.epoch, End.SET_ASIDE)
            await self._run(pausing.undo_resume, row)
            return "undid a resume that was cut short"
        if row.state == State.PAUSING and runs:
            # After a partition the request may yet arrive, and stop a VM that is thought to run.
            late = row.next_snapshot_id if self._plane.fleet.is_cluster else None
            if late and not await self._host.call_off_pause(row.id, row.epoch, late):
                return None
            await self._run(pausing.undo_pause, row)
            return "undid a pause that was cut short"
        if (
            row.state == State.PAUSING
            and row.next_snapshot_id
            and await self._host.snapshot_status(row.next_snapshot_id)
        ):
            await self._run(pausing.finish_pause, row)
            return "finished a pause that was cut short"
        if self._ends is None:
            self._ends = (await self._host.report() if self._plane.fleet.is_cluster else report).ended
        ended = self._ends.get(row.id)
        if ended is None or ended.epoch != row.epoch:
            ended = Ended(epoch=row.epoch, reason="Ramet was killed or its host went down", end=End.HOST_LOST)
        await self._plane.end_lost(row, ended.reason, ended.end)
        if runs:
            await self._host.stop(row.id, row.epoch, ended.end)
        return f"recorded the end of a sandbox: {ended.reason}"
