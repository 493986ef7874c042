"""What a control plane does unasked: it watches its hosts, ends what is overdue, and deletes what is unused.

Each host has a loop of its own, so that one that is slow or silent holds up no other.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import structlog

from controlplane.base_template import BaseTemplateTracker
from controlplane.db import sandboxes
from controlplane.db.database import SECOND, DatabaseUnavailable, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.expiry import CONCURRENT_PAUSES, Expiry
from controlplane.fleet.catching_up import keep_pauses
from controlplane.fleet.members import LOCAL
from controlplane.fleet.removal import write_off_strays
from controlplane.fleet.watch import Watch
from controlplane.lifecycle import Lifecycle
from controlplane.plane import Plane
from controlplane.states import State
from ramet.blame import End
from ramet.errors import Conflict, HostUnreachable, NotFound
from ramet.tasks import log_failure

log = structlog.get_logger()

EXPIRIES_PER_POLL = 4
COLLECT_INTERVAL_S = 30
CLUSTER_COLLECT_INTERVAL_S = 10
ENDS_REMEMBERED_S = 24 * 3600


async def _unless_away(step: Callable[[], Awaitable[None]]) -> None:
    with suppress(HostUnreachable, DatabaseUnavailable):  # Each outage is logged once, and a later step makes up.
        await step()


class Reconciler:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._fleet, self._run = plane, plane.fleet, plane.database.run
        self._base, self._expiry = BaseTemplateTracker(plane), Expiry(plane)
        self._poll_s = plane.settings.poll_interval_s
        self._watching: set[str] = set()
        self._in_outage: set[str] = set()
        self._caught_up: set[str] = set()

    async def start(self) -> None:
        """Alone, it first mends what the last run left, if the agent answers."""
        await self._base.recall()
        background, is_cluster = self._plane.background, self._fleet.is_cluster
        often_s = self._poll_s / EXPIRIES_PER_POLL
        if is_cluster:
            background.repeat("taking up hosts", often_s, self._take_up_hosts)
        else:
            await self._visit(LOCAL)
            await _unless_away(self._collect)
            background.repeat("reconciling", self._poll_s, partial(self._visit, LOCAL))
        background.repeat("ending overdue sandboxes", often_s, partial(_unless_away, self.expire))
        interval_s = CLUSTER_COLLECT_INTERVAL_S if is_cluster else COLLECT_INTERVAL_S
        background.repeat("collecting snapshots", interval_s, partial(_unless_away, self._collect))

    async def _take_up_hosts(self) -> None:
        for host_id in self._fleet.watched - self._watching:
            self._watching.add(host_id)
            self._plane.background.start("watching a host", self._watch(host_id))

    async def _watch(self, host_id: str) -> None:
        # Hosts that are taken up together would otherwise be visited together ever after.
        await asyncio.sleep(random.uniform(0, min(self._poll_s, len(self._watching) / 100)))
        while host_id in self._fleet.watched:
            try:
                await self._visit(host_id)
            except Exception as error:
                log_failure("reconciling", error, host=host_id)
            await asyncio.sleep(self._poll_s)
        self._watching.remove(host_id)
        self._caught_up.discard(host_id)
        self._in_outage.discard(host_id)

    async def _visit(self, host_id: str) -> None:
        try:
            host = self._fleet.host(host_id)
            if host_id not in self._caught_up:
                await keep_pauses(self._plane, host)
                self._caught_up.add(host_id)
            await Watch(self._plane, host).reconcile()
            await self._base.refresh(host)
        except DatabaseUnavailable:
            self._caught_up.discard(host_id)  # What comes back may be a backup, or a standby that lagged.
        except HostUnreachable as error:
            if host_id not in self._in_outage:
                log.warning(
                    "the host agent is unreachable; its sandboxes are left as they are", host=host_id, cause=str(error)
                )
            self._in_outage.add(host_id)
        else:
            if host_id in self._in_outage:
                log.info("the host agent answers", host=host_id)
            self._in_outage.discard(host_id)

    async def _collect(self) -> None:
        if not self._fleet.is_cluster:
            await self._base.refresh()  # A template that the agent has just gone back to must not count as unused.
        await self.tidy()

    async def reconcile(self) -> None:
        """Each watched host, once."""
        for host_id in sorted(self._fleet.watched):
            await Watch(self._plane, self._fleet.host(host_id)).reconcile()

    async def expire(self) -> None:
        await self._expiry.step()

    async def tidy(self) -> None:
        if leads := self._plane.leads:
            await self._run(sandboxes.forget_ended, now() - ENDS_REMEMBERED_S * SECOND)
            if self._fleet.is_cluster:
                await write_off_strays(self._plane)
        await self._plane.collector.sweep(leads=leads)

    async def pause_everything(self) -> int:
        """For a clean stop. Returns how many sandboxes could not be paused."""
        await self._plane.drain()
        await self.expire()
        lifecycle, slots = Lifecycle(self._plane), asyncio.Semaphore(CONCURRENT_PAUSES)

        async def failed_to_pause(row: SandboxRow) -> bool:
            try:
                async with slots:
                    await lifecycle.pause(row.team_id, row.id, end=End.SET_ASIDE)
            except (NotFound, Conflict):
                pass  # Somebody else was first.
            except Exception as error:
                log_failure("pausing a sandbox", error, sandbox=row.id)
                return True
            return False

        return sum(await asyncio.gather(*map(failed_to_pause, await self._run(sandboxes.in_states, {State.RUNNING}))))
