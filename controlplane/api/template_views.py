"""Response bodies of the routes for templates. As in `views`, what is optional is left out rather than null."""

import uuid

from controlplane.api.views import ENVD_VERSION, Json, timestamp
from controlplane.db.builds import BuildRow
from controlplane.db.catalogue import Tagged
from controlplane.db.schema import SYSTEM_TEAM
from controlplane.db.templates import TemplateRow
from controlplane.names import DEFAULT_TAG
from controlplane.templates.tags import Described
from ramet.blame import with_tag
from ramet.wire import LogLine

NO_BUILD = str(uuid.UUID(int=0))


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def build_id(tagged: Tagged) -> str:
    """The SDKs want a UUID also for what no build made: a snapshot, or the base template."""
    return tagged.build_id or str(uuid.uuid5(uuid.NAMESPACE_OID, tagged.snapshot_id))


def names(row: TemplateRow) -> Json:
    is_public = row.team_id == SYSTEM_TEAM
    aliases = [row.name] if row.name else []
    full = aliases if is_public else [f"{row.team_id}/{name}" for name in aliases]
    return {"templateID": row.id, "public": is_public, "aliases": aliases, "names": full}


def _size(of: BuildRow | Tagged) -> Json:
    return {"cpuCount": of.cpu_count, "memoryMB": of.memory_mb, "diskSizeMB": of.disk_mb, "envdVersion": ENVD_VERSION}


def _limits(row: BuildRow | None) -> Json:
    return _given(maxCpuCount=row.max_cpu_count, maxMemoryMB=row.max_memory_mb) if row else {}


def build(row: BuildRow) -> Json:
    times = {"createdAt": timestamp(row.created_at), "updatedAt": timestamp(row.updated_at)}
    end = {"finishedAt": timestamp(row.updated_at)} if row.has_ended else {}
    return {"buildID": row.id, "status": row.shown_as} | times | end | _size(row) | _limits(row)


def _history(row: TemplateRow) -> Json:
    return {
        "createdAt": timestamp(row.created_at),
        "updatedAt": timestamp(row.updated_at),
        "createdBy": None,
        "lastSpawnedAt": timestamp(row.last_spawned_at) if row.last_spawned_at else None,
        "spawnCount": row.spawn_count,
        "buildCount": row.build_count,
        "isDefault": row.team_id == SYSTEM_TEAM,
    }


def requested(template: TemplateRow, row: BuildRow) -> Json:
    """What the current SDKs need, and what the first that had templates did."""
    return names(template) | _history(template) | _size(row) | {"buildID": row.id, "tags": row.tags}


def template(found: Described) -> Json:
    current, made_by, last = found.current, found.current_build, found.last_build
    view = names(found.template) | _history(found.template) | {"buildStatus": last.shown_as if last else "ready"}
    if sized := current or last:
        view |= {"buildID": build_id(current) if current else NO_BUILD} | _size(sized) | _limits(made_by)
    if current and current.tag == DEFAULT_TAG:
        times = dict.fromkeys(("createdAt", "updatedAt"), timestamp(current.created_at))
        unbuilt = {"buildID": build_id(current), "status": "ready"} | times | _size(current)
        view["defaultBuild"] = build(made_by) if made_by else unbuilt
    origin = made_by or last
    return view | (_given(description=origin.source, rametPinned=origin.pinned) if origin else {})


def tag(tagged: Tagged) -> Json:
    return {"tag": tagged.tag, "buildID": build_id(tagged), "createdAt": timestamp(tagged.created_at)}


def log_entries(entries: list[LogLine]) -> list[Json]:
    return [{"timestamp": timestamp(entry.at), "level": entry.level, "message": entry.message} for entry in entries]


def status(row: BuildRow, entries: list[LogLine]) -> Json:
    view: Json = {"templateID": row.template_id, "buildID": row.id, "status": row.shown_as}
    if failure := row.failure:
        message = with_tag(failure.message, failure.blame, failure.error_code)
        view["reason"] = _given(message=message, step=failure.step, error_code=failure.error_code, blame=failure.blame)
    return view | {"logs": [], "logEntries": log_entries(entries)}
