"""What the groups of routes share: authentication and pages."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from fastapi import Query, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from controlplane.db.pages import Page

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

Authenticate = Callable[[Request], Awaitable[str]]
"""A dependency that gives the caller's team."""
Limit = Annotated[int, Query(ge=1, le=1000)]
Word = Annotated[str | None, Query(pattern=r"^[ -~]{0,200}$")]
"""An id or a name to look for."""
NextToken = Annotated[str | None, Query(alias="nextToken")]


def paged(page: Page[T], view: Callable[[T], dict[str, Any]]) -> JSONResponse:
    headers = {"X-Next-Token": page.next_token} if page.next_token else {}
    return JSONResponse([view(item) for item in page.items], headers=headers)


def paged_models(page: Page[M]) -> JSONResponse:
    return paged(page, lambda item: item.model_dump(mode="json"))
