"""Opens a control plane, alone in front of one host or as a replica in a cluster, and mends what the last run left."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from sqlalchemy import Connection

from controlplane.audit import assembly as audit
from controlplane.auth import install_first_key
from controlplane.db import hosts, replicas
from controlplane.db.hosts import HostRow
from controlplane.db.opening import open_database
from controlplane.fleet.members import Fleet, HostState, Member
from controlplane.hosts import Host
from controlplane.moves import assembly as moves
from controlplane.plane import Plane
from controlplane.reconciler import Reconciler
from controlplane.rollouts.closing import Closer
from controlplane.sharing import values
from ramet.config import Settings
from ramet.errors import SetupError


def _settle_alone(db: Connection, replica_id: str, host_id: str) -> HostRow:
    if any(row.public_key for row in hosts.every(db)):
        raise SetupError("The database is a cluster's, so each control plane on it needs RAMET_JOIN_TOKEN_FILE.")
    replicas.be_the_only(db, replica_id)
    hosts.add(db, host_id, HostState.READY)
    row = hosts.get(db, host_id)
    assert row is not None
    return row


async def _stand_alone(plane: Plane, host: Host) -> None:
    row = await plane.database.run_unsynced(_settle_alone, plane.id, host.id)
    host.speak_for(await plane.database.run_unsynced(values.cluster_id))
    plane.fleet.replicas = frozenset({plane.id})
    member = Member(host.id, HostState(row.state), state_reason=row.state_reason, leaving=row.leaving)
    plane.fleet.members[host.id] = member


async def _join_replicas(plane: Plane, undo: AsyncExitStack) -> None:
    # Only a cluster pays for importing `cryptography`.
    from controlplane.fleet.authority import load_or_make
    from controlplane.fleet.heartbeat import Heartbeat
    from controlplane.fleet.joining import join_app
    from controlplane.fleet.roster import Roster

    authority = await plane.database.run(load_or_make)
    plane.fleet.door = join_app(plane.database, authority, plane.settings)
    roster = Roster(plane, authority.calling_context())
    undo.callback(roster.close)
    plane.fleet.on_report.append(roster.note)
    heartbeat = Heartbeat(plane, roster)
    undo.push_async_callback(heartbeat.leave)
    await heartbeat.start()


@asynccontextmanager
async def open_plane(settings: Settings, host: Host | None, api_key: str) -> AsyncIterator[Plane]:
    """Opens whether or not any host agent answers. With no `host`, it is a replica and hosts join it."""
    async with AsyncExitStack() as undo:
        database = await undo.enter_async_context(open_database(settings))
        plane = Plane(database, Fleet(host) if host else Fleet(is_cluster=True), settings)
        try:
            await (_stand_alone(plane, host) if host else _join_replicas(plane, undo))
            await install_first_key(database, settings, api_key)
            await Reconciler(plane).start()
            moves.install(plane)
            audit.install(plane)
            Closer(plane).install()
            yield plane
        finally:
            await plane.background.close()
