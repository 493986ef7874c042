"""The routes that request, start and follow a build, and those for imports."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import JSONResponse

from controlplane.api import template_requests as requests
from controlplane.api import template_views as views
from controlplane.api import uploads
from controlplane.api.common import Authenticate
from controlplane.db import build_logs
from controlplane.db import templates as template_rows
from controlplane.plane import Plane
from controlplane.templates import building
from controlplane.templates.service import Templates
from ramet.build_wire import UploadKey
from ramet.errors import InvalidRequest, Unsupported
from ramet.import_wire import IMPORTS_PATH, UPLOADS_PATH, Cancelled, Import, Imported, Poll
from ramet.wire import Level

LogLimit = Annotated[int, Query(ge=0, le=1000)]


def routes(plane: Plane, templates: Templates, authenticate: Authenticate) -> APIRouter:
    Team = Annotated[str, Depends(authenticate)]
    router, run = APIRouter(), plane.database.run

    # Older SDKs use /v2.
    @router.post("/v2/templates", status_code=202)
    @router.post("/v3/templates", status_code=202)
    async def request_build(team: Team, body: requests.NewBuild) -> JSONResponse:
        if not (name := body.name or body.alias):
            raise InvalidRequest("A template needs a name.")
        template, row = await run(building.request, plane.settings, team, name, body.tags, body.size)
        return JSONResponse(views.requested(template, row), 202)

    @router.get("/templates/{template:path}/files/{key}", status_code=201)
    async def link_for_files(team: Team, template: str, key: UploadKey, request: Request) -> JSONResponse:
        await run(template_rows.find, team, template)
        return JSONResponse(await uploads.link(plane, request, team, key), 201)

    @router.post("/v2/templates/{template:path}/builds/{build_id}", status_code=202)
    async def start_build(team: Team, template: str, build_id: str, body: requests.StartBuild) -> JSONResponse:
        row = await run(building.get, team, template, build_id)
        log_in = partial(body.from_image_registry.log_in, plane.settings) if body.from_image_registry else None
        await templates.start(row, body.recipe, body.from_template or None, log_in)
        return JSONResponse({}, 202)

    @router.get("/templates/{template:path}/builds/{build_id}/status")
    async def build_status(
        team: Team,
        template: str,
        build_id: str,
        offset: Annotated[int, Query(alias="logsOffset", ge=0, lt=1 << 31)] = 0,
        limit: LogLimit = 100,
        level: Level = "debug",
    ) -> JSONResponse:
        # In this order, an ended build is never shown with less than its whole log.
        row = await run(building.get, team, template, build_id)
        return JSONResponse(views.status(row, await run(build_logs.from_offset, row.id, level, offset, limit)))

    @router.get("/templates/{template:path}/builds/{build_id}/logs")
    async def build_log(
        team: Team,
        template: str,
        build_id: str,
        cursor: Annotated[int | None, Query(ge=0, lt=1 << 50, description="Milliseconds since the epoch.")] = None,
        direction: Literal["forward", "backward"] = "forward",
        limit: LogLimit = 100,
        level: Level = "debug",
    ) -> JSONResponse:
        row, forward = await run(building.get, team, template, build_id), direction == "forward"
        at = None if cursor is None else cursor * 1000 + (0 if forward else 999)
        entries = await run(build_logs.from_time, row.id, level, at, forward, limit)
        return JSONResponse({"logs": views.log_entries(entries)})

    @router.post("/templates", include_in_schema=False)
    async def push_with_docker() -> None:
        raise Unsupported.feature("builds that push an image with Docker. Use Template.build or `e2b template create`")

    @router.get(f"{UPLOADS_PATH}/{{key}}")
    async def link_for_archive(team: Team, key: UploadKey, request: Request) -> JSONResponse:
        return JSONResponse(await uploads.link(plane, request, team, key))

    @router.post(IMPORTS_PATH)
    async def import_images(team: Team, body: Import) -> list[Imported]:
        return await templates.import_images(team, body)

    @router.post(f"{IMPORTS_PATH}/status")
    async def import_status(team: Team, body: Poll) -> list[Imported]:
        return await templates.imports_among(team, body.build_ids)

    @router.delete(IMPORTS_PATH)
    async def cancel_imports(team: Team) -> Cancelled:
        return Cancelled(count=await templates.cancel_imports(team))

    return router
