"""Renewing the leases of a host's sandboxes that have checkpoints.

A renewal reads the host's clock, is recorded, and only then reaches the host, which counts from that reading. So
every lease ends within its duration of the last renewal on record, whatever was delayed, and whatever clocks say.
"""

import asyncio
from collections.abc import Awaitable
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection, delete, insert, select, update

from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.schema import leases, sandboxes
from controlplane.plane import Plane
from controlplane.states import UNDER_WAY, State
from ramet.errors import HostUnreachable
from ramet.ids import new_id
from ramet.moves_wire import Moment, Renewal
from ramet.remote_agent import NotSent

T = TypeVar("T")

ANSWER_TIMEOUT_S = 10
_LEASED = select(sandboxes.c.id, sandboxes.c.epoch).where(
    sandboxes.c.state.in_(sorted(UNDER_WAY | {State.RUNNING})),
    sandboxes.c.options["checkpoint_s"].as_integer().is_not(None),
)


class LeaseRow(NamedTuple):
    """A host has one for as long as it has sandboxes with checkpoints."""

    host_id: str
    renewal: str
    duration_ms: int


def every(db: Connection) -> list[LeaseRow]:
    return [LeaseRow(*row) for row in db.execute(select(*leases.c[LeaseRow._fields]))]


def is_latest(db: Connection, lease: LeaseRow) -> bool:
    latest: str | None = db.scalar(select(leases.c.renewal).where(leases.c.host_id == lease.host_id))
    return latest == lease.renewal


def holders(db: Connection, host_id: str) -> dict[str, int]:
    """The epoch of each."""
    return {row.id: row.epoch for row in db.execute(_LEASED.where(sandboxes.c.host_id == host_id))}


def forget_if_unused(db: Connection, host_id: str) -> None:
    if not holders(db, host_id):
        db.execute(delete(leases).where(leases.c.host_id == host_id))


def _record(db: Connection, host_id: str, duration_ms: int) -> dict[str, int]:
    runs, here = holders(db, host_id), leases.c.host_id == host_id
    before_ms = db.scalar(select(leases.c.duration_ms).where(here))
    # An earlier lease may outlast this one, if replicas differ in their settings.
    values = {"renewal": new_id(), "duration_ms": max(duration_ms, before_ms or 0)}
    if not runs:
        db.execute(delete(leases).where(here))
    elif before_ms is None:
        db.execute(insert(leases).values(host_id=host_id, **values))
    else:
        db.execute(update(leases).where(here).values(values))
    return runs


async def _in_time(host_id: str, call: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT_S):  # Python 3.11's wait_for can swallow a cancellation.
            return await call
    except TimeoutError:
        raise HostUnreachable(f"Host {host_id} did not answer in {ANSWER_TIMEOUT_S} s.") from None


class Leases:
    def __init__(self, plane: Plane) -> None:
        self._plane = plane
        self._turns = WeakValueDictionary[str, asyncio.Lock]()
        self._granted: dict[str, dict[str, int]] = {}

    async def renew(self, host_id: str) -> dict[str, int]:
        """Returns the runs that it covers. Outside a cluster nothing can run twice, so the host is not involved."""
        plane, duration_s = self._plane, self._plane.settings.lease_s
        if not plane.fleet.is_cluster:
            return await plane.database.run_unsynced(_record, host_id, round(duration_s * 1000))
        host = plane.fleet.host(host_id)
        since = Moment.model_validate_json(await _in_time(host_id, host.call("GET", "/clock")))
        runs = await plane.database.run(_record, host_id, round(duration_s * 1000))
        await _in_time(host_id, host.call("PUT", "/leases", Renewal(since=since, duration_s=duration_s, runs=runs)))
        return runs

    async def cover(self, row: SandboxRow) -> None:
        """Give a lease to a run that is about to start. One renewal serves all the children of a fork."""
        async with self._turns.setdefault(row.host_id, asyncio.Lock()):
            if self._granted.get(row.host_id, {}).get(row.id) != row.epoch:
                self._granted = {name: runs for name, runs in self._granted.items() if name in self._turns}
                try:
                    self._granted[row.host_id] = await self.renew(row.host_id)
                except HostUnreachable as error:
                    raise NotSent(str(error)) from None  # The start itself was not.
