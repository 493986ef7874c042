"""The routes of the audit trail."""

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse
from pydantic import AwareDatetime

from controlplane.api.common import Authenticate, Limit, Word
from controlplane.audit import exports, reading
from controlplane.audit.assembly import journals_of
from controlplane.db import events, sandboxes
from controlplane.db.database import microseconds_of
from controlplane.fleet.members import LOCAL
from controlplane.plane import Plane
from ramet.audit_wire import EVENTS_PATH, Events

MAX_WAIT_S = 30


async def _wanted(
    sandbox: Word = None,
    root: Word = None,
    run: Word = None,
    key: Word = None,
    kind: Annotated[str | None, Query(pattern=r"^[a-z_]{1,40}(,[a-z_]{1,40}){0,40}$")] = None,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
) -> events.Filter:
    bounds = (None if when is None else microseconds_of(when) for when in (since, until))
    return events.Filter(sandbox, root, run, key, kind.split(",") if kind else (), *bounds)


def routes(plane: Plane, authenticate: Authenticate) -> APIRouter:
    router, database = APIRouter(prefix=EVENTS_PATH), plane.database
    Team = Annotated[str, Depends(authenticate)]
    Wanted = Annotated[events.Filter, Depends(_wanted)]

    async def catch_up(team: str, wanted: events.Filter) -> None:
        """So that a caller finds what it has just done. A cluster's other hosts are at most a poll behind."""
        if not plane.fleet.is_cluster:
            await journals_of(plane).catch_up(LOCAL)
        elif (
            wanted.sandbox_id and (row := await database.read(sandboxes.get, wanted.sandbox_id)) and row.team_id == team
        ):
            await journals_of(plane).catch_up(row.host_id)

    @router.get("")
    async def list_events(
        team: Team,
        wanted: Wanted,
        order: Literal["asc", "desc"] = "asc",
        cursor: Annotated[int | None, Query(ge=0, lt=1 << 62)] = None,
        limit: Limit = 100,
        wait_s: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0,
    ) -> Events:
        await catch_up(team, wanted)
        if order == "desc":
            return await reading.backward(database, team, wanted, cursor, limit)
        return await reading.forward(database, team, wanted, cursor or 0, limit, wait_s)

    @router.get("/export")
    async def export(team: Team, wanted: Wanted, format: Literal["csv", "jsonl"] = "jsonl") -> StreamingResponse:
        await catch_up(team, wanted)

        async def content() -> AsyncIterator[bytes]:
            if format == "csv":
                yield exports.CSV_HEAD
            async for page in reading.pages(database, team, wanted):
                yield exports.as_csv(page) if format == "csv" else exports.as_json_lines(page)

        headers = {"content-disposition": f"attachment; filename=events.{format}", "x-content-type-options": "nosniff"}
        return StreamingResponse(content(), headers=headers, media_type=f"text/{'csv' if format == 'csv' else 'plain'}")

    return router
