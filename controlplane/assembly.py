"""Opens the control plane of one home, and mends what the last run left."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from sqlalchemy import Connection

from controlplane.auth import DEFAULT_TEAM, set_only_key
from controlplane.db import catalogue
from controlplane.db.database import SqliteDatabase, migrate
from controlplane.db.schema import SYSTEM_TEAM
from controlplane.hosts import Host
from controlplane.names import Reference
from controlplane.plane import Plane
from controlplane.reconciler import Reconciler
from ramet.tasks import Background
from ramet.wire import Resources


def register_base(db: Connection, host_id: str, snapshot_id: str, resources: Resources) -> None:
    catalogue.add_snapshot(db, snapshot_id, SYSTEM_TEAM, host_id, resources, has_memory=False)
    catalogue.tag(db, SYSTEM_TEAM, Reference(None, "base", None), snapshot_id, None)


@asynccontextmanager
async def open_plane(path: Path, host: Host, api_key: str, base_id: str, base_size: Resources) -> AsyncIterator[Plane]:
    async with AsyncExitStack() as undo:
        undo.push_async_callback(host.close)
        database = SqliteDatabase(path)
        undo.push_async_callback(database.close)
        await database.run(migrate)
        await database.run(set_only_key, DEFAULT_TEAM, api_key)
        await database.run(register_base, host.id, base_id, base_size)
        plane = Plane(database, host)
        reconciler, background = Reconciler(plane), Background()
        await reconciler.reconcile()
        await reconciler.tidy()
        undo.push_async_callback(background.close)
        reconciler.run_in(background)
        yield plane
