"""Paging by a key, so that rows that come or go between pages shift nothing."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import Column, Connection, Row, Select, literal, tuple_

from ramet.errors import InvalidRequest

T = TypeVar("T")


@dataclass(frozen=True)
class Paging:
    limit: int = 100
    token: str | None = None
    newest_first: bool = True


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    next_token: str | None


def _decode(token: str) -> tuple[int, str]:
    try:
        found = re.fullmatch(r"(\d{1,18}) ([A-Za-z0-9._-]+)", base64.urlsafe_b64decode(token).decode("ascii"))
    except ValueError:
        found = None
    if found is None:
        raise InvalidRequest("nextToken is not a token that this API gave out.")
    return int(found[1]), found[2]


def fetch_page(
    db: Connection, query: Select[Any], time: Column[int], name: Column[str], paging: Paging, *null: Column[Any]
) -> Page[Row[Any]]:
    """`null` are columns before `time` in the index that the query holds to NULL.

    Unless it is told to order by those too, PostgreSQL does not see that the index has the order, and sorts every row.
    """
    if paging.token:
        key, last = tuple_(time, name), tuple_(*map(literal, _decode(paging.token)))
        query = query.where(key < last if paging.newest_first else key > last)
    order = [column.desc() if paging.newest_first else column.asc() for column in (*null, time, name)]
    rows = db.execute(query.order_by(*order).limit(paging.limit + 1)).all()
    if len(rows) <= paging.limit:
        return Page(rows, None)
    last_row = rows[paging.limit - 1]._mapping
    return Page(rows[: paging.limit], base64.urlsafe_b64encode(f"{last_row[time]} {last_row[name]}".encode()).decode())
