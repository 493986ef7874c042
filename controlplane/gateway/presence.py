"""Which host runs a sandbox. If none does: why not, waiting for its move, and resuming it for traffic."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from sqlalchemy import or_, select

from controlplane.db import sandboxes, schema
from controlplane.db.database import DatabaseUnavailable
from controlplane.db.sandbox_row import SandboxRow
from controlplane.fleet.members import LOCAL
from controlplane.gateway.finder import Finder
from controlplane.gateway.routes import Routes
from controlplane.hosts import Host
from controlplane.lifecycle import Lifecycle
from controlplane.plane import Plane
from controlplane.states import SHOWN_AS, State
from ramet.blame import IN_TRANSIT, End
from ramet.errors import Busy, NotFound, RametError, SandboxGone
from ramet.finding_wire import Signed
from ramet.signatures import signed_by
from ramet.tasks import SingleFlight

# A sandbox may be paused again between its resume and the request's next try.
TRIES = 4
# After this the hosts are asked, since a database that hangs takes longer to be known for gone.
DATABASE_PATIENCE_S = 1
MOVE_POLL_S = 0.1
_COLUMNS = schema.sandboxes.c
_TOKENS = select(_COLUMNS.id, _COLUMNS.access_token).where(_COLUMNS.state.in_(list(SHOWN_AS)))
_COMES_BACK = or_(_COLUMNS.options["resume_on_traffic"].as_boolean(), _COLUMNS.end_code.in_(IN_TRANSIT))
_SIGNED_FIELDS = ("path", "username", "signature", "signature_expiration")

MayWake = Callable[[SandboxRow], bool]


class Presence:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._fleet, self._lifecycle = plane, plane.fleet, Lifecycle(plane)
        self._routes, self._finder = Routes(plane.fleet, plane.settings.max_routes), Finder(plane.fleet)
        self._resumes, self._reads = SingleFlight[None](), SingleFlight[SandboxRow]()
        self._scans = SingleFlight[list[tuple[str, str]]]()

    async def row(self, sandbox_id: str) -> SandboxRow:
        """Raises SandboxGone unless it is running or paused, or between the two."""
        row = await self._plane.database.read(sandboxes.get, sandbox_id)
        if self._fleet.is_cluster and row and row.state in (State.RUNNING, State.PAUSING):
            self._routes.learn(sandbox_id, row.host_id)
        else:
            self._routes.forget(sandbox_id)
        if row is None or row.state == State.STARTING:
            raise SandboxGone("it never existed, or ended long ago")
        if row.state == State.ENDED:
            raise SandboxGone(row.end_reason or "it has ended", row.end)
        return row

    async def row_if_prompt(self, sandbox_id: str) -> SandboxRow | None:
        if self._plane.database.answers:
            with suppress(DatabaseUnavailable, TimeoutError):
                async with asyncio.timeout(DATABASE_PATIENCE_S):
                    return await self._reads.run(sandbox_id, partial(self.row, sandbox_id))
        return None

    async def host_of(self, sandbox_id: str, may_wake: MayWake) -> Host:
        """The one to try."""
        if not self._fleet.is_cluster:
            return self._fleet.host(LOCAL)
        if host_id := self._routes.host_of(sandbox_id):
            return self._fleet.host(host_id)
        if (row := await self.row_if_prompt(sandbox_id)) is None:
            if place := await self._finder.find(sandbox_id):
                self._routes.learn(sandbox_id, place.host_id)
                return self._fleet.host(place.host_id)
            row = await self.row(sandbox_id)
        if row.state in (State.PAUSED, State.RESUMING):
            row = await self._bring_back(row, None, may_wake)
        return self._fleet.host(row.host_id)

    async def has_left(self, sandbox_id: str, host: Host) -> bool:
        """For a host that could not be reached."""
        self._routes.forget(sandbox_id)
        row = await self.row_if_prompt(sandbox_id) if self._fleet.is_cluster else None
        return row is not None and (row.host_id != host.id or row.state == State.PAUSED)

    async def running_signer(self, method: str, query: Mapping[str, str]) -> str | None:
        """The sandbox that a signed URL is for. With one host there is no need to know."""
        if not self._fleet.is_cluster or "signature" not in query:
            return None
        fields = tuple((name, query[name]) for name in _SIGNED_FIELDS if name in query)
        if place := await self._finder.find(Signed(method=method, query=fields)):
            self._routes.learn(place.sandbox_id, place.host_id)
        return place.sandbox_id if place else None

    async def _tokens_of_the_absent(self) -> list[tuple[str, str]]:
        silent = [member.id for member in self._fleet.members.values() if not member.answers]
        tokens = _TOKENS.where(or_(_COMES_BACK, _COLUMNS.host_id.in_(silent)))
        return await self._plane.database.read(lambda db: [(name, token) for name, token in db.execute(tokens)])

    async def signer(self, method: str, query: Mapping[str, str]) -> str | None:
        """The same among those that no host could own up to: they are resumed by traffic, moving or cut off."""
        # It scans, and anybody can ask for it, so it takes one of the database's connections at most.
        candidates = await self._scans.run("", self._tokens_of_the_absent)
        found = next((name for name, token in candidates if signed_by(token, method, query)), None)
        return found or await self.running_signer(method, query)  # Its move may have ended in between.

    async def recall(self, sandbox_id: str, host: Host, absence: RametError, may_wake: MayWake) -> None:
        """For a sandbox that `host` does not run. Returns if some host should by now, and else raises why not."""
        self._routes.forget(sandbox_id)
        row = await (self.row_if_prompt if self._fleet.is_cluster else self.row)(sandbox_id)
        if row is None or row.host_id != host.id:
            return
        if row.state != State.RUNNING:
            await self._bring_back(row, absence, may_wake)
        elif row.checkpoint_id:  # If its VM has died, it is about to be taken back to that.
            await asyncio.sleep(self._plane.settings.poll_interval_s)

    async def _poll(self, sandbox_id: str) -> SandboxRow:
        await asyncio.sleep(MOVE_POLL_S)
        return await self.row(sandbox_id)

    async def _bring_back(self, row: SandboxRow, absence: RametError | None, may_wake: MayWake) -> SandboxRow:
        wait_s, began = self._plane.settings.move_wait_s, time.monotonic()
        while row.in_transit and row.state != State.RUNNING:
            if time.monotonic() - began >= wait_s:
                raise Busy(f"The sandbox is still being moved to another host after {wait_s:g} s (RAMET_MOVE_WAIT_S).")
            row = await self._reads.run(f"moving {row.id}", partial(self._poll, row.id))
        if row.state == State.RUNNING:
            return row
        if not (row.options.resume_on_traffic and may_wake(row)):
            if absence and row.state != State.PAUSED:  # The host knows better so far.
                raise absence
            raise SandboxGone("it is paused; connect to it to resume it", row.end if row.end_code else End.PAUSED)
        try:
            await self._resumes.run(row.id, partial(self._lifecycle.resume_for_traffic, row))
        except NotFound:
            await self.row(row.id)  # If it has ended meanwhile, this says why.
            raise
        return await self.row(row.id)
