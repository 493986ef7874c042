"""The routes for a sandbox's metrics and logs, which its host remembers."""

import asyncio
import json
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Depends, Query
from pydantic import TypeAdapter

from controlplane.api.common import Authenticate, Limit
from controlplane.api.views import Json, timestamp
from controlplane.db import sandboxes
from controlplane.db.database import SECOND
from controlplane.db.sandbox_row import SandboxRow
from controlplane.lifecycle import Lifecycle
from controlplane.plane import Plane
from ramet.errors import HostUnreachable, InvalidRequest, NotFound
from ramet.wire import Level, LogLine, Metric

MAX_SANDBOX_IDS = 100
# As seconds this is the year 5138, so a larger bound is in milliseconds, which is what SDK 2.0 sends.
MILLISECONDS_FROM = 10**11

Moment = Annotated[int | None, Query(ge=0)]
_METRICS, _LINES = TypeAdapter(list[Metric]), TypeAdapter(list[LogLine])
_LEVELS = get_args(Level)


def _metric(metric: Metric) -> Json:
    return {
        "timestamp": timestamp(metric.at),
        "timestampUnix": metric.at // SECOND,
        "cpuCount": metric.cpu_count,
        "cpuUsedPct": metric.cpu_used_pct,
        "memUsed": metric.memory_used,
        "memTotal": metric.memory_total,
        "memCache": metric.memory_cache,
        "diskUsed": metric.disk_used,
        "diskTotal": metric.disk_total,
    }


def _entry(line: LogLine) -> Json:
    return {"timestamp": timestamp(line.at), "level": line.level, "message": line.message, "fields": {}}


def _seconds(bound: int) -> int:
    return bound // 1000 if bound > MILLISECONDS_FROM else bound


def routes(plane: Plane, authenticate: Authenticate) -> APIRouter:
    lifecycle, router = Lifecycle(plane), APIRouter()
    Team = Annotated[str, Depends(authenticate)]

    async def remembered(row: SandboxRow, what: str) -> bytes:
        """A host that was removed took its memories with it."""
        if row.host_id not in plane.fleet.members:
            return b"[]"
        return await plane.fleet.host(row.host_id).call("GET", f"/sandboxes/{row.id}/{what}", quick=True)

    async def metrics_of(team: str, sandbox_id: str) -> list[Metric]:
        return _METRICS.validate_json(await remembered(await lifecycle.get(team, sandbox_id), "metrics"))

    async def latest_of(team: str, sandbox_id: str) -> list[Metric]:
        try:
            return (await metrics_of(team, sandbox_id))[-1:]
        except NotFound:
            return []
        except HostUnreachable:
            if not plane.fleet.is_cluster:  # There, one host must not hide the sandboxes of all the others.
                raise
            return []

    async def lines_of(team: str, sandbox_id: str) -> list[LogLine]:
        """Also of a sandbox that has ended."""
        row = await plane.database.read(sandboxes.get, sandbox_id)
        if row is None or row.team_id != team:
            row = await lifecycle.get(team, sandbox_id)
        return _LINES.validate_json(await remembered(row, "logs"))

    @router.get("/sandboxes/metrics")
    async def latest_metrics(team: Team, sandbox_ids: Annotated[list[str], Query()]) -> Json:
        names = {name for given in sandbox_ids for name in given.split(",")}
        if len(names) > MAX_SANDBOX_IDS:
            raise InvalidRequest(f"sandbox_ids can name up to {MAX_SANDBOX_IDS} sandboxes.")
        latest = await asyncio.gather(*(latest_of(team, name) for name in names))
        return {"sandboxes": {name: _metric(found[0]) for name, found in zip(names, latest, strict=True) if found}}

    @router.get("/sandboxes/{sandbox_id}/metrics")
    async def metrics(team: Team, sandbox_id: str, start: Moment = None, end: Moment = None) -> list[Json]:
        return [
            _metric(metric)
            for metric in await metrics_of(team, sandbox_id)
            if _seconds(start or 0) <= metric.at // SECOND and (end is None or metric.at // SECOND <= _seconds(end))
        ]

    @router.get("/sandboxes/{sandbox_id}/logs")
    async def logs(team: Team, sandbox_id: str, start: Moment = None, limit: Limit = 1000) -> Json:
        lines = [line for line in await lines_of(team, sandbox_id) if line.at // 1000 >= (start or 0)][:limit]
        texts = (json.dumps({"level": line.level, "logger": "sandbox", "message": line.message}) for line in lines)
        plain = [{"timestamp": timestamp(line.at), "line": text} for line, text in zip(lines, texts, strict=True)]
        return {"logs": plain, "logEntries": [_entry(line) for line in lines]}

    @router.get("/v2/sandboxes/{sandbox_id}/logs")
    async def search_logs(
        team: Team,
        sandbox_id: str,
        cursor: Moment = None,
        limit: Limit = 1000,
        direction: Literal["forward", "backward"] = "forward",
        level: Level = "debug",
        search: str = "",
    ) -> Json:
        sign = 1 if direction == "forward" else -1
        found = [
            _entry(line)
            for line in (await lines_of(team, sandbox_id))[::sign]
            if (cursor is None or sign * (line.at // 1000 - cursor) >= 0)
            and _LEVELS.index(line.level) >= _LEVELS.index(level)
            and search in line.message
        ]
        return {"logs": found[:limit]}

    return router
