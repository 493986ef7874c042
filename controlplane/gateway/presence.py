"""What the database knows of a sandbox that its host does not run, and resuming it for traffic."""

from collections.abc import Callable, Mapping
from functools import partial

from sqlalchemy import select

from controlplane.db import sandboxes, schema
from controlplane.db.sandboxes import SandboxRow
from controlplane.lifecycle import Lifecycle
from controlplane.plane import Plane
from controlplane.states import SHOWN_AS, State
from ramet.blame import End
from ramet.errors import NotFound, RametError, SandboxGone
from ramet.signatures import signed_by
from ramet.tasks import SingleFlight

# A sandbox may be paused again between its resume and the request's next try.
TRIES = 4
_WAKEFUL = select(schema.sandboxes.c.id, schema.sandboxes.c.access_token).where(
    schema.sandboxes.c.state.in_(list(SHOWN_AS)), schema.sandboxes.c.options["resume_on_traffic"].as_boolean()
)


class Presence:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._lifecycle = plane, Lifecycle(plane)
        self._resumes = SingleFlight[None]()

    async def row(self, sandbox_id: str) -> SandboxRow:
        """Raises SandboxGone unless it is running or paused, or between the two."""
        row = await self._plane.database.run(sandboxes.get, sandbox_id)
        if row is None or row.state == State.STARTING:
            raise SandboxGone("it never existed, or ended long ago")
        if row.state == State.ENDED:
            raise SandboxGone(row.end_reason or "it has ended", row.end)
        return row

    async def signer(self, method: str, query: Mapping[str, str]) -> str | None:
        """The sandbox that a signed URL is for, if it is one that traffic resumes."""
        candidates = await self._plane.database.run(lambda db: db.execute(_WAKEFUL).all())
        return next((name for name, token in candidates if signed_by(token, method, query)), None)

    async def recall(self, sandbox_id: str, absence: RametError, may_wake: Callable[[SandboxRow], bool]) -> None:
        """For a sandbox that its host does not run. Returns if it should by now, and else raises why not."""
        row = await self.row(sandbox_id)
        if row.state == State.RUNNING:
            return
        if not (row.options.resume_on_traffic and may_wake(row)):
            if row.state != State.PAUSED:  # The host knows better so far.
                raise absence
            raise SandboxGone("it is paused; connect to it to resume it", row.end if row.end_code else End.PAUSED)
        try:
            await self._resumes.run(sandbox_id, partial(self._lifecycle.resume_for_traffic, row))
        except NotFound:
            await self.row(sandbox_id)  # If it has ended meanwhile, this says why.
            raise
