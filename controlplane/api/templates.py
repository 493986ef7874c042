"""The routes for templates and their tags. A name may hold a slash, which is decoded by the time a route sees it."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp

from controlplane.api import builds, uploads
from controlplane.api import template_requests as requests
from controlplane.api import template_views as views
from controlplane.api.common import Authenticate, Limit, NextToken, paged
from controlplane.api.views import Json
from controlplane.db import catalogue
from controlplane.db import templates as template_rows
from controlplane.db.pages import Paging
from controlplane.db.schema import SYSTEM_TEAM
from controlplane.plane import Plane
from controlplane.templates import tags
from controlplane.templates.service import Templates

UPLOAD_PREFIX = uploads.UPLOAD_PREFIX
_STATUS = "(waiting|building|ready|error)"


def _words(text: str) -> list[str]:
    return text.lower().split(",") if text else []


def routes(plane: Plane, templates: Templates, authenticate: Authenticate) -> APIRouter:
    Team = Annotated[str, Depends(authenticate)]
    router, run = APIRouter(), plane.database.run

    async def all_of(team_id: str) -> JSONResponse:
        found, token = list[Json](), None
        while True:
            page = await run(tags.described_page, team_id, Paging(token=token))
            found += map(views.template, page.items)
            if not (token := page.next_token):
                return JSONResponse(found)

    @router.get("/templates")
    async def list_all(team: Team) -> JSONResponse:
        return await all_of(team)

    @router.get("/default-templates")
    async def list_built_in(team: Team) -> JSONResponse:
        return await all_of(SYSTEM_TEAM)

    @router.get("/v2/templates")
    async def list_templates(team: Team, limit: Limit = 100, token: NextToken = None) -> JSONResponse:
        return paged(await run(tags.described_page, team, Paging(limit, token)), views.template)

    # The first route that matches wins, so those with fixed words come before those that take any name.
    @router.get("/templates/aliases/{name:path}")
    async def exists(team: Team, name: str) -> JSONResponse:
        found = await run(tags.usable, team, name)
        return JSONResponse({"templateID": found.template_id, "public": found.team_id == SYSTEM_TEAM})

    @router.post("/templates/tags", status_code=201)
    async def assign_tags(team: Team, body: requests.AssignTags) -> JSONResponse:
        target, labels, replaced = await run(tags.assign, team, body.target, body.tags)
        await plane.collect(*replaced)
        return JSONResponse({"tags": labels, "buildID": views.build_id(target)}, 201)

    @router.delete("/templates/tags", status_code=204)
    async def remove_tags(team: Team, body: requests.RemoveTags) -> None:
        await plane.collect(*await run(tags.remove, team, body.name, body.tags))

    router.include_router(builds.routes(plane, templates, authenticate))

    @router.get("/templates/{name:path}/tags")
    async def get_tags(team: Team, name: str) -> JSONResponse:
        return JSONResponse([views.tag(each) for each in await run(tags.listed, team, name)])

    @router.get("/templates/{name:path}/builds")
    async def list_builds(
        team: Team,
        name: str,
        statuses: Annotated[str, Query(pattern=rf"^({_STATUS}(,{_STATUS}){{0,15}})?$")] = "",
        labels: Annotated[str, Query(alias="tags", max_length=8192)] = "",
        limit: Limit = 100,
        token: NextToken = None,
    ) -> JSONResponse:
        page = await run(tags.builds_page, team, name, _words(statuses), _words(labels), Paging(limit, token))
        return paged(page, lambda each: views.build(each[0]) | {"tags": each[1]})

    @router.get("/v2/templates/{name:path}")
    async def get_info(team: Team, name: str) -> JSONResponse:
        return JSONResponse(views.template(await run(tags.describe, team, name)))

    @router.get("/templates/{name:path}")
    async def get_with_builds(team: Team, name: str, limit: Limit = 100, token: NextToken = None) -> JSONResponse:
        view = views.template(await run(tags.describe, team, name))
        page = await run(tags.builds_page, team, name, [], [], Paging(limit, token))
        headers = {"X-Next-Token": page.next_token} if page.next_token else {}
        return JSONResponse(view | {"builds": [views.build(row) for row, _ in page.items]}, headers=headers)

    @router.patch("/templates/{name:path}")
    @router.patch("/v2/templates/{name:path}")
    async def update(team: Team, name: str, body: requests.Update) -> JSONResponse:
        template, _ = await run(template_rows.find, team, name)
        template_rows.check_is_own(template, team)
        return JSONResponse(views.names(template))

    @router.delete("/templates/{name:path}", status_code=204)
    async def delete(team: Team, name: str) -> None:
        await plane.collect(*await run(catalogue.untag, team, name))

    return router


def upload_app(plane: Plane, templates: Templates) -> ASGIApp:
    """Gets all that is under UPLOAD_PREFIX, with no key."""
    return uploads.create_app(plane)
