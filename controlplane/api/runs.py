"""The routes for runs and their checkpoints."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends
from fastapi.responses import JSONResponse
from pydantic import AfterValidator
from sqlalchemy import Connection

from controlplane.api.common import Authenticate, Limit, NextToken, paged_models
from controlplane.db import runs, sandboxes
from controlplane.db.pages import Paging
from controlplane.plane import Plane
from controlplane.rollouts import checkpoints
from controlplane.rollouts.closing import Closer
from controlplane.states import ON_A_HOST, State
from ramet.audit_wire import API_PREFIX
from ramet.errors import Conflict
from ramet.rollout_wire import NAME_PATTERN, NAME_RULE, Checkpoint, CloseRun, RunOptions, RunView


def _checked(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(f"a name is {NAME_RULE}")
    return name


Name = Annotated[str, AfterValidator(_checked)]


def _remove(db: Connection, team_id: str, run: str) -> list[str]:
    """Returns its checkpoints' snapshots."""
    kept = checkpoints.listed(db, team_id, run)
    if left := sandboxes.of_run(db, team_id, run, ON_A_HOST | {State.PAUSED}):
        raise Conflict(f"The run {run} still has {len(left)} sandboxes. `ramet runs kill {run}` ends them.")
    freed = [name for each in kept for name in checkpoints.remove(db, team_id, run, each.name)]
    runs.remove(db, team_id, run)
    return freed


def routes(plane: Plane, authenticate: Authenticate) -> APIRouter:
    router, database = APIRouter(prefix=f"{API_PREFIX}/runs"), plane.database
    closer, taker = Closer(plane), checkpoints.Checkpoints(plane)
    Team = Annotated[str, Depends(authenticate)]

    @router.get("")
    async def list_runs(team: Team, limit: Limit = 100, token: NextToken = None) -> JSONResponse:
        return paged_models(await database.read(runs.page, team, Paging(limit, token)))

    @router.get("/{run}")
    async def get_run(team: Team, run: Name) -> RunView:
        return await database.read(runs.view, team, run)

    @router.put("/{run}")
    async def open_run(team: Team, run: Name, body: RunOptions | None = None) -> RunView:
        await database.run(runs.open_run, team, run, body or RunOptions())
        return await get_run(team, run)

    @router.post("/{run}/renew", status_code=204)
    async def renew(team: Team, run: Name) -> None:
        await database.run_unsynced(runs.renew, team, run)

    @router.post("/{run}/close")
    async def close(team: Team, run: Name, body: CloseRun) -> RunView:
        await closer.close(team, run, body.action)
        return await get_run(team, run)

    @router.delete("/{run}", status_code=204)
    async def remove(team: Team, run: Name) -> None:
        await plane.collect(*await database.run(_remove, team, run))

    @router.get("/{run}/checkpoints")
    async def list_checkpoints(team: Team, run: Name) -> list[Checkpoint]:
        return await database.read(checkpoints.listed, team, run)

    @router.get("/{run}/checkpoints/{checkpoint}")
    async def get_checkpoint(team: Team, run: Name, checkpoint: Name) -> Checkpoint:
        return await database.read(checkpoints.get, team, run, checkpoint)

    @router.post("/{run}/checkpoints/{checkpoint}", status_code=201)
    async def take_checkpoint(team: Team, run: Name, checkpoint: Name) -> Checkpoint:
        return await taker.take(team, run, checkpoint)

    @router.post("/{run}/checkpoints/{checkpoint}/restore")
    async def restore_checkpoint(team: Team, run: Name, checkpoint: Name) -> Checkpoint:
        return await taker.restore(team, run, checkpoint)

    @router.delete("/{run}/checkpoints/{checkpoint}", status_code=204)
    async def remove_checkpoint(team: Team, run: Name, checkpoint: Name) -> None:
        await plane.collect(*await database.run(checkpoints.remove, team, run, checkpoint))

    return router
