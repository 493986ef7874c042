"""One sandbox's search for a host in a cluster: where it may go, and whether to go on when a host fails it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from sqlalchemy import Connection

from controlplane.db.snapshots import SnapshotRow
from controlplane.fleet.members import Fleet
from controlplane.scheduler.cordons import Failure
from controlplane.scheduler.errors import SnapshotAway
from controlplane.scheduler.needs import Need
from controlplane.scheduler.placing import Scheduler
from ramet.blame import Blame
from ramet.errors import Busy, HostUnreachable, NoCapacity, NotFound, RametError, SandboxGone, StaleEpoch, explain
from ramet.remote_agent import NotSent
from ramet.telemetry.metrics import PLACEMENTS

T = TypeVar("T")

MAX_FAILED_HOSTS = 3
# The SDK gives a request 60 s.
LAST_TRY_S = 30
PUBLISH_WAIT_S = 30


def may_have_started(error: BaseException) -> bool:
    return isinstance(error, HostUnreachable | StaleEpoch) and not isinstance(error, NotSent)


class Search:
    def __init__(self, scheduler: Scheduler, fleet: Fleet, snapshot: SnapshotRow, need: Need, wait_s: float) -> None:
        self._scheduler, self._fleet = scheduler, fleet
        self.snapshot, self._need = snapshot, need
        self._began_at = time.monotonic()
        self._deadline = self._began_at + wait_s
        self._failures: list[Failure] = []

    async def book(self, sandbox_id: str, record: Callable[[Connection, str], T]) -> T:
        """Calls `record` with the host, in the transaction that has found room there."""
        try:
            with PLACEMENTS.measure():
                return await self._book(sandbox_id, record)
        except Busy:
            if self._failures and not isinstance(self._failures[-1].error, NotSent):
                raise self._failures[-1].error from None  # It says more than that no other host is left.
            raise

    async def _book(self, sandbox_id: str, record: Callable[[Connection, str], T]) -> T:
        scheduler, maker, need = self._scheduler, self.snapshot.host_id, self._need
        if not self.snapshot.durable and need.only is None:
            if booked := await scheduler.try_to_book(replace(need, only=maker), record, sandbox_id):
                return booked.result
            if problem := await self._publish():
                try:
                    return await scheduler.book(replace(need, only=maker), record, sandbox_id, self._deadline)
                except Busy:
                    raise self._away(f"cannot take the sandbox now, nor upload the snapshot: {problem}") from None
        return await scheduler.book(self._need, record, sandbox_id, self._deadline)

    async def _publish(self) -> str | None:
        """Says why no other host can have the snapshot, if that is known."""
        snapshot, began_at = self.snapshot, time.monotonic()
        try:
            if self._fleet.answers(snapshot.host_id):
                async with asyncio.timeout(PUBLISH_WAIT_S):
                    self.snapshot = await self._scheduler.publisher.publish(snapshot.host_id, snapshot.id)
        except HostUnreachable:
            pass  # It may have been uploaded before its host went, which another host will find out.
        except TimeoutError:
            return "the upload is still under way"
        except RametError as error:
            return str(error).rstrip(".")
        self._deadline += time.monotonic() - began_at
        host_class = self._need.host_class and self.snapshot.host_class
        self._need = replace(self._need, host_class=host_class, disk_format=self.snapshot.disk_format)
        return None

    def _away(self, what: str) -> SnapshotAway:
        return SnapshotAway(
            f"Snapshot {self.snapshot.id} is not in the blob store yet, and host {self.snapshot.host_id}, which has "
            f"it, {what}. Nothing was changed: try again later."
        )

    def note_failure(self, host_id: str, raised: Exception, began_at: float) -> None:
        """Returns if another host should be tried, and else raises what the caller is to be told."""
        error, now, ranking = explain(raised), time.monotonic(), self._scheduler.ranking
        if isinstance(error, NoCapacity):  # Builds take room too, and real memory may run out first.
            ranking.note_refusal(host_id)
            if now < self._began_at + LAST_TRY_S:
                return
        is_missing = isinstance(error, NotFound) and not isinstance(error, SandboxGone)
        if is_missing and not self.snapshot.durable and host_id != self.snapshot.host_id:
            raise self._away("does not answer") from None
        if error.blame == Blame.WORKLOAD and not is_missing:
            raise raised
        if isinstance(error, HostUnreachable):
            ranking.note_failure(host_id)
        self._failures.append(Failure(host_id, error, began_at, now))
        self._need = replace(self._need, avoid=self._need.avoid | {host_id})
        if may_have_started(error) or not self.may_go_on:
            raise raised

    @property
    def may_go_on(self) -> bool:
        return (
            len(self._failures) < MAX_FAILED_HOSTS
            and time.monotonic() < self._began_at + LAST_TRY_S
            and any(map(self._need.is_met_by, self._fleet.members.values()))
        )

    def note_success(self, host_id: str) -> None:
        self._scheduler.cordons.started(host_id, self._failures)
        for failure in self._failures:
            self._scheduler.ranking.note_failure(failure.host_id)
