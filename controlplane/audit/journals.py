"""Copies what hosts have noted into the database.

A host's position moves in the transaction that adds its events, and only from where it was read. So each is copied
once, however many control planes try.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection, insert, select, update

from controlplane.db import events, lineage
from controlplane.db.database import DatabaseUnavailable
from controlplane.db.schema import journals
from controlplane.hosts import Host
from controlplane.moves.jobs import Jobs
from controlplane.plane import Plane
from ramet.errors import HostUnreachable
from ramet.wire import Report

FRESH_WAIT_S = 3


def _position(db: Connection, host_id: str) -> int:
    return db.scalar(select(journals.c.position).where(journals.c.host_id == host_id)) or 0


def _copy(db: Connection, host_id: str, before: int, after: int, rows: Sequence[Mapping[str, object]]) -> bool:
    if _position(db, host_id) != before:
        return False
    if not db.execute(update(journals).where(journals.c.host_id == host_id).values(position=after)).rowcount:
        db.execute(insert(journals).values(host_id=host_id, position=after))
    events.add_rows(db, rows)
    return True


class Journals:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._database = plane, plane.database
        self._jobs = Jobs(plane.background, "copying a host's journal", "host")
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._copied: dict[str, int] = {}
        """Only to know when there is nothing to ask for."""

    async def note(self, host: Host, report: Report) -> None:
        if report.journal_end and report.journal_end != self._copied.get(host.id):
            self._jobs.start(host.id, partial(self._pull, host, fresh=False))

    async def catch_up(self, host_id: str) -> None:
        """With all that the host has seen by now, if it says so promptly."""
        fleet = self._plane.fleet
        if fleet.answers(host_id):
            pulling = self._plane.background.start("copying a journal", self._pull(fleet.host(host_id), fresh=True))
            await asyncio.wait([pulling], timeout=FRESH_WAIT_S)

    async def _pull(self, host: Host, *, fresh: bool) -> None:
        with suppress(HostUnreachable, DatabaseUnavailable):  # The host keeps its journal until the next try.
            async with self._turns[host.id]:
                while await self._pull_page(host, fresh):
                    pass

    async def _pull_page(self, host: Host, fresh: bool) -> bool:
        """Says whether there may be more."""
        position = await self._database.glance(_position, host.id)
        if (page := await host.journal(position, fresh=fresh)) is None:
            return False
        if page.position != position:
            owners = await self._database.glance(lineage.owners, {each.sandbox_id for each in page.happenings})
            rows = [
                vars(each) | owners[each.sandbox_id] | {"host_id": host.id}
                for each in page.happenings
                if each.sandbox_id in owners
            ]
            if not await self._database.run_unsynced(_copy, host.id, position, page.position, rows):
                return True
        self._copied[host.id] = page.position
        return page.has_more
