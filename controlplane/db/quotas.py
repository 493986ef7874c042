"""What a team uses, and whether it may use more.

Use is counted from the rows themselves, so no counter can drift. A serializable transaction that counts and then adds
collides with any other that adds meanwhile, which keeps a quota exact across control planes.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, func, select

from controlplane.db.schema import sandboxes, teams, template_tags
from controlplane.states import UNDER_WAY, State
from ramet.blame import IN_TRANSIT
from ramet.errors import RateLimited
from ramet.team_wire import Quotas, Usage
from ramet.wire import Resources

OF_TEAM = select(*teams.c[tuple(Quotas.model_fields)]).where(teams.c.id == bindparam("team_id"))
_OWN = sandboxes.c.team_id == bindparam("team_id")
_TOTALS = select(func.count(), func.sum(sandboxes.c.memory_mb), func.sum(sandboxes.c.cpu_count)).where(_OWN)
# One that Ramet is moving keeps its place, since nothing may refuse its resume.
_RUNNING, _RUNNING_IN_RUN = (
    totals.where(sandboxes.c.state.in_(sorted(UNDER_WAY | {State.RUNNING}))).union_all(
        totals.where(sandboxes.c.state == State.PAUSED, sandboxes.c.end_code.in_(IN_TRANSIT))
    )
    for totals in (_TOTALS, _TOTALS.where(sandboxes.c.run == bindparam("run")))
)
# A resume that fails leaves the sandbox paused, so it keeps its place until it runs.
_PAUSED = select(func.count()).where(_OWN, sandboxes.c.state.in_((State.PAUSING, State.PAUSED, State.RESUMING)))
_TAGGED = select(func.count()).where(
    template_tags.c.team_id == bindparam("team_id"), template_tags.c.build_id.is_(None)
)
_STORED = select(_PAUSED.scalar_subquery() + _TAGGED.scalar_subquery())


class QuotaExceeded(RateLimited):
    code = "quota_exceeded"


def of_team(db: Connection, team_id: str) -> Quotas | None:
    row = db.execute(OF_TEAM, {"team_id": team_id}).first()
    return Quotas(**row._asdict()) if row else None


def _running(db: Connection, team_id: str, run: str | None = None) -> tuple[int, int, int]:
    rows = db.execute(_RUNNING_IN_RUN if run else _RUNNING, {"team_id": team_id, "run": run}).all()
    count, memory_mb, cpu_count = (sum(filter(None, column)) for column in zip(*rows, strict=True))
    return count, memory_mb, cpu_count


def _stored(db: Connection, team_id: str) -> int:
    return int(db.execute(_STORED, {"team_id": team_id}).scalar_one())


def usage(db: Connection, team_id: str) -> Usage:
    count, memory_mb, cpu_count = _running(db, team_id)
    return Usage(sandboxes=count, memory_mb=memory_mb, cpu_count=cpu_count, snapshots=_stored(db, team_id))


def _within(most: int | None, used: int, more: int, what: str, cure: str, whose: str = "team") -> None:
    if most is not None and used + more > most:
        raise QuotaExceeded(f"The {whose}'s quota is {most} {what}, and this would make {used + more}. {cure} first.")


def check(db: Connection, team_id: str, starting: Collection[Resources] = (), storing: int = 0) -> None:
    """Refuse what would take the team past a quota. Call it in the transaction that adds the rows, before it does.

    `starting` has the size of each sandbox to create, fork or resume, and `storing` counts snapshots and pauses.
    For a team without quotas this is one look-up.
    """
    check_against(db, team_id, db.execute(OF_TEAM, {"team_id": team_id}).one(), starting, storing)


def check_against(
    db: Connection, team_id: str, limits: Sequence[int | None], starting: Collection[Resources], storing: int
) -> None:
    """Like `check`, for a transaction that has read `OF_TEAM` already."""
    *most, most_stored = limits
    check_run(db, team_id, None, most, starting)
    if storing and most_stored is not None:
        _within(most_stored, _stored(db, team_id), storing, "snapshots and paused sandboxes", "Delete some")


def check_run(
    db: Connection, team_id: str, run: str | None, most: Sequence[int | None], starting: Collection[Resources]
) -> None:
    """The limits on what runs at once: in one run, or with None in the whole team."""
    if starting and any(limit is not None for limit in most):
        more = (len(starting), sum(size.memory_mb for size in starting), sum(size.cpu_count for size in starting))
        names = ("running sandboxes", "MiB of memory in running sandboxes", "CPUs in running sandboxes")
        # E2B's words, on which Harbor waits for a place and does not fail the trial.
        cure = "That is past its maximum number of concurrent sandboxes. Kill or pause some"
        for limit, used, added, what in zip(most, _running(db, team_id, run), more, names, strict=True):
            _within(limit, used, added, what, cure, "run" if run else "team")
