"""The operator's routes for hosts."""

from dataclasses import replace

import structlog
from fastapi import APIRouter

from controlplane.db import hosts
from controlplane.db.hosts import HostRow
from controlplane.fleet import removal
from controlplane.fleet.members import HostState, Member
from controlplane.plane import Plane
from ramet.errors import InvalidRequest, NotFound
from ramet.host_wire import HOSTS_PATH, Cordon, HostView, Losses

log = structlog.get_logger()

_FACTS = {"release", "memory_mb", "spare_mb", "cpu_count", "idle_cpus"}


def _view(row: HostRow, member: Member, sandboxes: int, booked_mb: int) -> HostView:
    return HostView(
        id=row.id,
        state=row.state,
        reason=row.state_reason,
        leaving=row.leaving,
        answers=member.answers,
        seen_at=row.seen_at or member.seen_at,
        address=row.address,
        port=row.port,
        watcher_id=row.watcher_id,
        sandboxes=sandboxes,
        booked_mb=booked_mb,
        promisable_mb=member.facts.promisable_mb if member.facts else None,
        host_class=member.facts.host_class if member.facts else None,
        **(member.facts.model_dump(include=_FACTS) if member.facts else {}),
    )


def routes(plane: Plane) -> APIRouter:
    router, database, fleet = APIRouter(prefix=HOSTS_PATH), plane.database, plane.fleet

    async def check_exists(host_id: str) -> None:
        row = await database.read(hosts.get, host_id) if host_id.isprintable() else None
        if row is None:
            raise NotFound(f"There is no host {host_id[:100]!r}. `ramet host list` shows the hosts.")

    async def check_removable(host_id: str) -> None:
        await check_exists(host_id)
        if not fleet.is_cluster:
            raise InvalidRequest("This Ramet is no cluster, and cannot do without its one host.")

    async def set_state(host_id: str, state: HostState, reason: str | None) -> None:
        await check_exists(host_id)
        await database.run(hosts.set_state, host_id, state, reason)
        if member := fleet.members.get(host_id):
            fleet.members[host_id] = replace(member, state=state, state_reason=reason)
        log.info("the operator set a host's state", host=host_id, state=state.value)

    @router.get("")
    async def list_hosts() -> list[HostView]:
        rows, loads = await database.read(lambda db: (hosts.every(db), hosts.loads(db)))
        return [
            _view(row, fleet.members.get(row.id) or Member(row.id, answers=False), *loads.get(row.id, (0, 0)))
            for row in sorted(rows)
        ]

    @router.post("/{host_id}/cordon", status_code=204)
    async def cordon(host_id: str, body: Cordon | None = None) -> None:
        await set_state(host_id, HostState.CORDONED, (body or Cordon()).reason)

    @router.post("/{host_id}/uncordon", status_code=204)
    async def uncordon(host_id: str) -> None:
        await set_state(host_id, HostState.READY, None)

    @router.get("/{host_id}/losses")
    async def losses(host_id: str) -> Losses:
        await check_removable(host_id)
        return await removal.foresee(plane, host_id)

    @router.delete("/{host_id}")
    async def remove(host_id: str) -> Losses:
        await check_removable(host_id)
        lost = await removal.remove(plane, host_id)
        log.warning("the operator removed a host", host=host_id, running=len(lost.running), paused=len(lost.paused))
        return lost

    return router
