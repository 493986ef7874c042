"""The routes for templates and their builds."""

from fastapi import APIRouter
from starlette.types import ASGIApp

from controlplane.api.common import Authenticate
from controlplane.plane import Plane
from controlplane.templates.service import Templates
from ramet.web import new_app

UPLOAD_PREFIX = "/uploads/"


def routes(plane: Plane, templates: Templates, authenticate: Authenticate) -> APIRouter:
    from fastapi import Depends

    router = APIRouter()

    # A name holds a slash, which is decoded by the time a route sees it.
    @router.delete("/templates/{name:path}", status_code=204)
    async def delete(name: str, team: str = Depends(authenticate)) -> None:
        from controlplane.db import catalogue

        await plane.collect(*await plane.database.run(catalogue.untag, team, name))

    return router


def upload_app(plane: Plane, templates: Templates) -> ASGIApp:
    """Gets all that is under UPLOAD_PREFIX, with no limit on its size and no key."""
    return new_app("Ramet uploads", 1 << 20)
