"""Hosts with no VMs on one real store, and a control plane over them. Layers are plain bytes."""

import asyncio
from collections import Counter

from sqlalchemy import delete

from controlplane.db import catalogue, hosts, schema
from controlplane.db.database import SqliteDatabase
from controlplane.fleet.members import Fleet
from controlplane.hosts import Host
from controlplane.plane import Plane
from controlplane.sharing import values
from controlplane.sharing.collection_run import CollectionRun
from hostagent.sharing.collection import Collections
from hostagent.sharing.parts import SharedStore
from hostagent.sharing.routes import collection_routes
from hostagent.snapshots.layers import new_layer
from hostagent.snapshots.manifest import DiskImage, Manifest
from ramet.blobs.shared import ROOT, SharedDirectoryStore
from ramet.config import Settings
from ramet.errors import HostUnreachable
from ramet.ids import new_id
from ramet.sharing_wire import SHARING, Membership
from ramet.web import new_app
from ramet.wire import AGENT_PREFIX, Resources

SIZE = Resources(cpu_count=1, memory_mb=128, disk_mb=1)


class CountingStore(SharedDirectoryStore):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.opened = Counter()

    def tail(self, key, length, *, fresh):
        self.opened[key] += 1
        return super().tail(key, length, fresh=fresh)


def content_of(layer):
    return layer.id.encode() * 100


class Node(Host):
    """Both ends of the line to one host."""

    def __init__(self, name, directory, shared_dir, **settings):
        super().__init__(name, self._serve, "")
        self.root, self.is_away, self.before_call = directory / name, False, None
        self.settings = Settings(shared_dir=shared_dir, **settings)
        self._open()

    def _open(self):
        self.store = CountingStore(self.settings.shared_dir, self.id, 60)
        self.store._patience.seconds = 0.05  # An absent store fails soon, and a busy machine fails nothing.
        self.shared = SharedStore(self.root, self.store, self.settings)
        self.layers, self.snapshots = self.shared.layers, self.shared.snapshots
        self.snapshots.load()
        self.collections, self._app = Collections(self.shared, "class", 3600), None

    async def _serve(self, scope, receive, send):
        if self._app is None:
            self._app = new_app("host", 1 << 24)
            self._app.include_router(collection_routes(self.collections), prefix=AGENT_PREFIX + SHARING)
        await self._app(scope, receive, send)

    async def call(self, method, path, message=None):
        if self.before_call:
            await self.before_call(path)
        if self.is_away:
            raise HostUnreachable(f"Host {self.id} is away.")
        return await super().call(method, path, message)

    async def delete_snapshot(self, snapshot_id):
        await self.snapshots.erase(snapshot_id)

    async def stop_agent(self):
        await self.collections.close()
        await self.snapshots.close()
        await self.layers.close()

    async def restart(self):
        await self.stop_agent()
        self._open()

    def layer(self, lender=None):
        layer = new_layer("disk", lender)
        self.layers.path(layer).write_bytes(content_of(layer))
        return layer

    def add(self, name, *layers, **more):
        self.snapshots.add(Manifest(id=name, resources=SIZE, disk=DiskImage(format="test", layers=layers), **more))

    async def check(self, layers):
        with self.layers.pin(layers):
            await self.layers.fetch(layers)
            assert [self.layers.path(each).read_bytes() for each in layers] == list(map(content_of, layers))

    async def read(self, name):
        async with self.snapshots.open(name) as manifest:
            await self.check(manifest.layers)
            return manifest.layers

    def forget(self):
        """As if long idle."""
        for entry in self.snapshots._entries.values():
            entry.used_at = -float("inf")
        self.snapshots.forget_idle()

    def files(self):
        return {path.name for path in (self.root / "layers").iterdir() if not path.suffix}


class Cluster:
    def __init__(self, directory, shared_dir, count=3, **settings):
        directory.mkdir(exist_ok=True)
        (shared_dir / ROOT).mkdir(parents=True, exist_ok=True)
        self.nodes = [Node(f"host-{number}", directory, shared_dir, **settings) for number in range(count)]
        self.database, self.store = SqliteDatabase(directory / "state.db"), self.nodes[0].store
        self.plane = Plane(self.database, Fleet(*self.nodes, is_cluster=True), Settings())

    async def __aenter__(self):
        await self.database.migrate()
        for node in self.nodes:
            await self.database.run_unsynced(hosts.add, node.id, "ready")
        await self.introduce()
        return self

    async def introduce(self):
        self.id = await self.database.run_unsynced(values.cluster_id)
        for node in self.nodes:
            await node.shared.member.tell(Membership(cluster_id=self.id))

    async def __aexit__(self, *_):
        await self.plane.background.close()
        await asyncio.gather(*(node.stop_agent() for node in self.nodes))
        await self.database.close()

    async def make(self, node, *layers, stored=True):
        name = new_id("snap-")
        await self.database.run_unsynced(catalogue.add_snapshot, name, "default", node.id, SIZE, False)
        node.add(name, *layers)
        await (node.snapshots.upload if stored else node.snapshots.persist)(name)
        return name

    async def forget_row(self, name):
        query = delete(schema.snapshots).where(schema.snapshots.c.id == name)
        await self.database.run_unsynced(lambda db: db.execute(query).rowcount)

    async def delete(self, node, name):
        await node.delete_snapshot(name)
        await self.forget_row(name)

    async def collect(self):
        return await CollectionRun(self.plane).run()

    def stored(self, kind="layers"):
        return set(self.store.names(kind))
