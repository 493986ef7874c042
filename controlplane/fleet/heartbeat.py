"""One replica's part in a cluster: it shows that it lives, buries those that do not, and takes its share of hosts."""

import asyncio
import hashlib
import time
from collections.abc import Collection
from contextlib import suppress

import structlog

from controlplane.db import hosts, replicas
from controlplane.db.database import DatabaseUnavailable
from controlplane.db.hosts import HostRow
from controlplane.fleet.roster import Roster
from controlplane.plane import Plane

log = structlog.get_logger()

FAREWELL_S = 2


def watcher_for(host_id: str, live: Collection[str]) -> str:
    """All replicas agree on it unasked, and one that comes or goes moves no hosts but its own."""
    return max(live, key=lambda name: hashlib.sha256(f"{name} {host_id}".encode()).digest())


class Heartbeat:
    def __init__(self, plane: Plane, roster: Roster) -> None:
        self._plane, self._fleet, self._roster = plane, plane.fleet, roster
        self._run, self._read = plane.database.run_unsynced, plane.database.read
        self._beats: dict[str, tuple[int, float]] = {}
        """Each replica's last beat, and since when this one has seen it stand. So no two clocks are compared."""
        self._interval_s, self._looked_at = plane.settings.poll_interval_s, 0.0
        self._share: dict[str, bool] = {}

    async def start(self) -> None:
        await self.beat()
        await self.share()
        background = self._plane.background
        # Apart, so that a replica does not look dead because its other work is slow.
        background.repeat("showing that this replica lives", self._interval_s, self.beat)
        background.repeat("sharing out the hosts", self._interval_s, self.share)

    async def beat(self) -> None:
        with suppress(DatabaseUnavailable):  # The database logs its outage, once.
            await self._run(replicas.beat, self._plane.id)
            await self._look_around()

    async def _look_around(self) -> None:
        beats, moment = await self._read(replicas.beats), time.monotonic()
        patience_s = self._plane.settings.replica_silent_s
        # What kept this replica from the database may have kept all. Each gets its full time again.
        earlier = self._beats if moment - self._looked_at < patience_s / 2 + self._interval_s else {}
        self._looked_at = moment
        self._beats = {
            name: earlier[name] if name in earlier and earlier[name][0] == at else (at, moment)
            for name, at in beats.items()
        }
        dead = {name: at for name, (at, since) in self._beats.items() if moment - since > patience_s}
        if dead:
            await self._run(replicas.bury, dead)
            log.warning("taking over from replicas that have fallen silent", replicas=sorted(dead))
        if (live := frozenset(beats.keys() - dead.keys() | {self._plane.id})) != self._fleet.replicas:
            self._fleet.replicas, self._share = live, {}

    async def share(self) -> None:
        with suppress(DatabaseUnavailable):
            await self._roster.record()
            await self._pass_watch(await self._roster.refresh())
            plane = self._plane
            if await self._read(replicas.has_idle_claims, plane.id, plane.busy):
                await self._run(replicas.give_up_idle, plane.id, plane.busy)

    async def _pass_watch(self, rows: list[HostRow]) -> None:
        me, live, known = self._plane.id, self._fleet.replicas | {self._plane.id}, self._share
        self._share = share = {
            row.id: known[row.id] if row.id in known else watcher_for(row.id, live) == me for row in rows
        }
        self._fleet.watched = {row.id for row in rows if share[row.id] and row.watcher_id == me}
        take = [row.id for row in rows if share[row.id] and row.watcher_id not in live]
        leave = [row.id for row in rows if not share[row.id] and row.watcher_id == me]
        if take or leave:
            self._fleet.watched |= set(await self._run(hosts.pass_watch, me, take, leave))

    async def leave(self) -> None:
        """Once this replica's work has ended, so that the others need not wait to take over."""
        with suppress(DatabaseUnavailable, TimeoutError):
            async with asyncio.timeout(FAREWELL_S):
                await self._run(replicas.bury, {self._plane.id: None})
