"""A fork: one capture, and children on the parent's host for as long as they fit there.

A paused parent needs no capture: its children start from its pause.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Connection

from controlplane import pausing
from controlplane.creation import child_of
from controlplane.db import quotas, runs, sandboxes, snapshots
from controlplane.db.database import SECOND, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.snapshots import SnapshotRow
from controlplane.options import Options
from controlplane.plane import Plane
from controlplane.scheduler.needs import Need
from controlplane.starting import Launch, Starter, scheduler_of
from controlplane.states import State, about
from ramet.errors import Busy, RametError, explain
from ramet.ids import new_id
from ramet.network_policy import NetworkPolicy
from ramet.rollout_wire import Forks
from ramet.telemetry.phases import lap, timed
from ramet.wire import Capture

CONCURRENT_STARTS = 128
"""A host sets memory aside for each start that is under way, and would refuse most of a thousand at once."""


def _admit(db: Connection, children: Sequence[SandboxRow]) -> None:
    first, sizes = children[0], [row.resources for row in children]
    quotas.check(db, first.team_id, sizes)
    runs.admit(db, first.team_id, first.run, sizes)


def _add(db: Connection, children: Sequence[SandboxRow]) -> int:
    snapshots.require(db, children[0].snapshot_id)
    _admit(db, children)
    sandboxes.add(db, children)
    return len(children)


def _fit_for(child: SandboxRow, wanted: Forks) -> SandboxRow:
    if wanted.purpose == "fork":
        return child
    network = child.network if wanted.keep_network else NetworkPolicy(allow_internet_access=False)
    return replace(child, origin=wanted.purpose, network=network, options=Options(timeout_s=wanted.timeout_s))


class Fork:
    def __init__(self, plane: Plane, parent: SandboxRow, wanted: Forks) -> None:
        self._plane, self._starter, self._run = plane, Starter(plane), plane.database.run_unsynced
        self._parent, self._is_bare = parent, wanted.purpose == "grader"
        self._launch = Launch(wanted.timeout_s, from_disk=self._is_bare, bare=self._is_bare)
        self._snapshot_id = (parent.state == State.PAUSED and parent.snapshot_id) or new_id("snap-")
        self._children = [_fit_for(child_of(parent, self._snapshot_id, plane.id), wanted) for _ in range(wanted.count)]
        self._slots = asyncio.Semaphore(CONCURRENT_STARTS)
        self._snapshot: SnapshotRow | None = None
        """Only in a cluster."""
        self._refusal: Busy | None = None
        """Once one child has waited for a host in vain, the rest do not queue up to learn the same."""

    async def run(self) -> list[SandboxRow | RametError]:
        plane, parent, children = self._plane, self._parent, self._children
        try:
            with plane.working_on(self._snapshot_id, *(row.id for row in children)):
                await self._run(self._begin, pausing.origin(plane.id, plane.fleet, parent))
                lap("record")
                if parent.state != State.PAUSED:
                    await self._capture()
                lap("host")
                at_home = await self._add_at_home()
                lap("place")
                starts = (self._start(row, is_added=number < at_home) for number, row in enumerate(children))
                results = await asyncio.gather(*starts, return_exceptions=True)
                lap("children")
        finally:
            await plane.collect(self._snapshot_id)
        return [result if isinstance(result, SandboxRow) else explain(result) for result in results]

    def _begin(self, db: Connection, origin: pausing.Origin) -> None:
        parent = self._parent
        _admit(db, self._children)
        if parent.state != State.PAUSED:
            pausing.add_snapshot(db, parent, self._snapshot_id, not self._is_bare, origin)
        elif pausing.paused_as(db, parent) is None:
            raise Busy(f"Sandbox {parent.id} was resumed or killed just as it was to be forked.")
        elif parent.origin == "group" and parent.expires_at and (keep_s := parent.options.group_keep_s):
            # It outlasts its children, whose changes are told against it.
            expires_at = now() + ((self._launch.timeout_s or 0) + keep_s) * SECOND
            sandboxes.change(db, parent, expires_at=max(parent.expires_at, expires_at))

    async def _capture(self) -> None:
        parent = self._parent
        request = Capture(epoch=parent.epoch, snapshot_id=self._snapshot_id, purpose="fork", memory=not self._is_bare)
        with about(parent.id):
            await self._plane.fleet.host(parent.host_id).capture(parent.id, request)

    def _need(self, snapshot: SnapshotRow) -> Need:
        return replace(Need.of(self._parent.resources, snapshot, from_disk=self._is_bare), home=self._parent.host_id)

    async def _add_at_home(self) -> int:
        plane, children = self._plane, self._children
        if not plane.fleet.is_cluster:
            return await self._run(_add, children)
        self._snapshot = await plane.database.read(snapshots.require, self._snapshot_id)
        need, home = self._need(self._snapshot), plane.fleet.members.get(self._parent.host_id)
        if home is None or not need.is_met_by(home):
            return 0
        booked = await scheduler_of(plane).book_on(home, need, len(children), lambda db, fit: _add(db, children[:fit]))
        return booked.result if booked else 0

    async def _start(self, row: SandboxRow, *, is_added: bool) -> SandboxRow:
        with timed("controlplane", "fork_child", row.id):
            return await self._start_in_turn(row, is_added=is_added)

    async def _start_in_turn(self, row: SandboxRow, *, is_added: bool) -> SandboxRow:
        async with self._slots:
            lap("queue")
            if self._snapshot is None:
                return await self._starter.launch(row, self._launch, None)
            search = self._starter.search(self._snapshot, self._need(self._snapshot), waits=self._refusal is None)
            if not is_added and self._refusal:
                raise self._refusal

            def add(db: Connection, host_id: str) -> SandboxRow:
                _add(db, [placed := replace(row, host_id=host_id)])
                return placed

            try:
                return await self._starter.launch(
                    row if is_added else await search.book(row.id, add), self._launch, search
                )
            except Busy as refusal:
                self._refusal = refusal
                raise
            finally:
                if search.snapshot.durable:
                    self._snapshot = search.snapshot
