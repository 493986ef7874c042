"""The routes for groups, graders, rollbacks and the lineage."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path
from fastapi.responses import JSONResponse
from sqlalchemy import Connection

from controlplane import limits
from controlplane.api.common import Authenticate, Limit, NextToken, Word, paged_models
from controlplane.db import catalogue, lineage, snapshots
from controlplane.db.database import moment
from controlplane.db.pages import Page, Paging
from controlplane.lifecycle import Lifecycle
from controlplane.plane import Plane
from controlplane.rollouts.groups import make_group
from controlplane.rollouts.rollback import roll_back
from ramet.audit_wire import API_PREFIX
from ramet.errors import RametError
from ramet.rollout_wire import Forked, Forks, Marks, NewGroup, Node, Rollback, SnapshotNode, Standing
from ramet.web import failure

SandboxId = Annotated[str, Path(pattern=r"^[^\x00]+$")]


def _snapshot_page(db: Connection, team_id: str, sandbox_id: str | None, paging: Paging) -> Page[SnapshotNode]:
    page = catalogue.page(db, team_id, sandbox_id, None, paging)
    parents = snapshots.parents(db, [each.snapshot_id for each in page.items])
    nodes = [
        SnapshotNode(
            name=each.full_name,
            id=each.snapshot_id,
            parent_id=parents[each.snapshot_id],
            sandbox_id=each.sandbox_id,
            has_memory=each.has_memory,
            created_at=moment(each.created_at),
        )
        for each in page.items
    ]
    return Page(nodes, page.next_token)


def routes(plane: Plane, authenticate: Authenticate) -> APIRouter:
    router, database, lifecycle = APIRouter(prefix=API_PREFIX), plane.database, Lifecycle(plane)
    Team = Annotated[str, Depends(authenticate)]

    @router.post("/sandboxes/{sandbox_id}/forks", status_code=201)
    async def fork(team: Team, sandbox_id: SandboxId, body: Forks | None = None) -> list[Forked]:
        body = body or Forks()
        limits.check(plane.settings, "max_fork_count", "The fork's count", body.count)
        children = await lifecycle.fork_from(await lifecycle.settled(team, sandbox_id), body)
        return [
            Forked(error=failure(child)) if isinstance(child, RametError) else Forked(sandbox_id=child.id)
            for child in children
        ]

    @router.post("/sandboxes/{sandbox_id}/groups", status_code=201)
    async def group(team: Team, sandbox_id: SandboxId, body: NewGroup | None = None) -> Node:
        made = await make_group(plane, await lifecycle.settled(team, sandbox_id), (body or NewGroup()).keep_s)
        return await database.read(lineage.get, team, made.id)

    @router.post("/sandboxes/{sandbox_id}/rollback", status_code=204)
    async def rollback(team: Team, sandbox_id: SandboxId, body: Rollback) -> None:
        await roll_back(plane, team, sandbox_id, body.snapshot)

    @router.get("/sandboxes")
    async def list_nodes(
        team: Team,
        state: Standing | None = None,
        run: Word = None,
        parent: Word = None,
        order: Literal["asc", "desc"] = "desc",
        limit: Limit = 100,
        token: NextToken = None,
    ) -> JSONResponse:
        paging = Paging(limit, token, order == "desc")
        return paged_models(await database.read(lineage.page, team, lineage.Filter(state, run, parent), paging))

    @router.get("/sandboxes/{sandbox_id}")
    async def get_node(team: Team, sandbox_id: SandboxId) -> Node:
        return await database.read(lineage.get, team, sandbox_id)

    @router.get("/sandboxes/{sandbox_id}/lineage")
    async def get_line(team: Team, sandbox_id: SandboxId) -> list[Node]:
        return await database.read(lineage.line_of, team, sandbox_id)

    @router.patch("/sandboxes/{sandbox_id}")
    async def mark(team: Team, sandbox_id: SandboxId, body: Marks) -> Node:
        await database.run(lineage.mark, team, sandbox_id, body)
        return await database.read(lineage.get, team, sandbox_id)

    @router.get("/snapshots")
    async def list_snapshots(
        team: Team, sandbox: Word = None, limit: Limit = 100, token: NextToken = None
    ) -> JSONResponse:
        return paged_models(await database.read(_snapshot_page, team, sandbox, Paging(limit, token)))

    return router
