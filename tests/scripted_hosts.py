"""A control plane on a real database, with two hosts that can fail or stall at any call. Import `world` by name."""

import asyncio
import shutil
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from controlplane import lifecycle as lifecycle_module
from controlplane.base_template import register_base
from controlplane.creation import NewSandbox
from controlplane.db import hosts, replicas, sandboxes, schema, snapshots
from controlplane.db.database import DatabaseUnavailable, SqliteDatabase
from controlplane.fleet.members import Fleet, HostState
from controlplane.fleet.watch import Watch
from controlplane.lifecycle import Lifecycle
from controlplane.moves import arrivals, checkpoints, drains, jobs, keeper, status
from controlplane.moves.assembly import Moves
from controlplane.options import Options
from controlplane.plane import Plane
from controlplane.states import State
from ramet.config import Settings
from ramet.errors import Conflict, DiskFull, NotFound, RametError, SandboxGone
from ramet.remote_agent import NotSent
from ramet.wire import HostFacts, Report, Resources, SnapshotStatus

TEAM = "default"
SIZE = Resources(cpu_count=1, memory_mb=512, disk_mb=1024)
LEASE_S = 60


class ScriptedHost:
    def __init__(self, world, name):
        self.world, self.id, self.running, self.ended, self.local = world, name, {}, {}, set()
        self.until, self.starts, self.pauses, self.called_off = {}, [], 0, set()
        self.is_cut_off, self.leaving, self.is_released, self.room = False, None, False, 9
        self.before = {}
        """For each kind of call, something to await first."""

    async def _reach(self, call):
        if self.is_cut_off:
            raise NotSent(f"Host {self.id} does not answer.")
        if call in self.before:
            await self.before[call]()

    def executes(self, name):
        return name in self.running and self.until.get((name, self.running[name]), 0) > self.world.clock()

    def _upload(self, name):
        if self.world.store_is_down:
            raise RametError("The store does not answer.")
        self.world.store.add(name)

    async def call(self, method, path, message=None):
        await self._reach(path)
        if path == "/leases":
            self.until |= dict.fromkeys(message.runs.items(), message.since.seconds + message.duration_s)
        self.is_released |= path == "/drained"
        return f'{{"boot_id": "one", "seconds": {self.world.clock()}}}'

    async def start(self, name, request):
        await self._reach("start")
        if request.snapshot_id not in self.local | self.world.store:
            raise NotFound("There is no such snapshot.")
        if any(host.executes(name) for host in self.world.hosts.values()):
            self.world.ran_twice.append(name)
        self.running[name] = request.epoch
        self.starts.append(request)
        if not request.leased:
            self.until[name, request.epoch] = float("inf")
        assert self.executes(name), "it was started with no lease"

    async def capture(self, name, request):
        await self._reach(request.purpose)
        if self.running.get(name) != request.epoch:
            raise SandboxGone("it is not running")
        if request.snapshot_id in self.called_off:
            raise Conflict("It has been called off.")
        if request.purpose == "snapshot":
            self._upload(request.snapshot_id)
        self.local.add(request.snapshot_id)
        if request.purpose == "pause":
            del self.running[name]
            self.pauses += 1

    async def call_off_pause(self, name, epoch, snapshot_id):
        await self._reach("call off")
        self.called_off.add(snapshot_id)
        return self.running.get(name) == epoch

    async def publish(self, name):
        await self._reach("publish")
        if name not in self.local:
            raise NotFound("There is no such snapshot.")
        self._upload(name)

    async def snapshot_status(self, name):
        await self._reach("status")
        return SnapshotStatus(durable=name in self.world.store) if name in self.local else None

    async def stop(self, name, epoch, end):
        await self._reach("stop")
        if self.running.get(name, epoch + 1) <= epoch:
            del self.running[name]

    async def delete_snapshot(self, name):
        await self._reach("delete")
        self.local.discard(name)
        self.world.store.discard(name)

    @property
    def facts(self):
        sizes = {"memory_mb": 8192, "promisable_mb": self.room * SIZE.memory_mb, "spare_mb": 8192, "max_sandboxes": 9}
        return HostFacts(host_class="one", disk_format="qcow2", cpu_count=2, **sizes)

    async def report(self):
        await self._reach("report")
        return Report(running=dict(self.running), ended=self.ended, facts=self.facts, leaving=self.leaving)

    brief_report = report


class Outages(SqliteDatabase):
    is_down = False

    async def transact(self, work, *, synced):
        if self.is_down:
            raise DatabaseUnavailable("The database does not answer.")
        return await super().transact(work, synced=synced)


class World:
    """Its monotonic clock moves only when a test says so."""

    def __init__(self, database):
        self.database, self.store, self.store_is_down, self.ran_twice, self.now = database, {"base"}, False, [], 0
        self.hosts = {name: ScriptedHost(self, name) for name in "ab"}
        self.a, self.b = self.hosts.values()
        self.failures = []

    def clock(self):
        return self.now

    async def start_replica(self):
        settings = Settings(lease_s=LEASE_S, min_checkpoint_s=1, placement_wait_s=0)
        self.plane = Plane(self.database, Fleet(*self.hosts.values(), is_cluster=True), settings)
        self.life, self.moves = Lifecycle(self.plane), Moves(self.plane)
        await self.database.run(replicas.be_the_only, self.plane.id)
        await self.refresh()

    async def crash(self):
        async with asyncio.timeout(20):
            await self.plane.background.close()

    async def refresh(self):
        members = self.plane.fleet.members
        for row in await self.database.read(hosts.every):
            host = self.hosts[row.id]
            known = {"state": HostState(row.state), "answers": not host.is_cut_off, "facts": host.facts}
            members[row.id] = replace(members[row.id], **known)

    async def step(self, times=1, seconds=0):
        """What a replica does each second."""
        for _ in range(times):
            self.now += seconds
            with suppress(DatabaseUnavailable):
                await self.refresh()
                for host in self.hosts.values():
                    with suppress(NotSent):
                        await Watch(self.plane, host).reconcile()
            await self.moves.step()
            if self.failures:
                raise self.failures[0]
            await asyncio.sleep(0.005)

    async def until(self, condition, seconds=0):
        async with asyncio.timeout(60):
            while not (result := await value if asyncio.iscoroutine(value := condition()) else value):
                await self.step(seconds=seconds)
        return result

    async def start(self, **options):
        """On host a."""
        members = self.plane.fleet.members
        members["b"] = replace(members["b"], answers=False)
        row = await self.life.create(TEAM, NewSandbox("base", 1000, options=Options(**options)))
        await self.refresh()
        return row

    async def create(self, **options):
        """And wait for its first checkpoint."""
        row = await self.start(**options)
        if options.get("checkpoint_s"):
            row = await self.until(lambda: self.row(row, lambda row: row.checkpoint_id), seconds=0.25)
        return row

    async def row(self, row, condition=lambda _: True):
        current = await self.database.read(sandboxes.get, row.id)
        return current if condition(current) else None

    async def runs_on(self, row, host, seconds=0):
        def has_arrived(now):
            return (now.state, now.host_id) == (State.RUNNING, host.id) and now.epoch > row.epoch

        return await self.until(lambda: self.row(row, has_arrived), seconds)

    async def waits(self, row):
        return await self.until(lambda: self.row(row, lambda now: now.state == State.PAUSED and now.in_transit))

    async def drain(self):
        return await self.database.run(status.begin, "a")

    async def status(self, condition):
        async def reached():
            current = await self.database.read(status.of, "a")
            return current if condition(current) else None

        return await self.until(reached)

    async def drained(self):
        await self.status(lambda current: not current.left)

    async def snapshots(self):
        return await self.database.read(lambda db: set(db.scalars(select(schema.snapshots.c.id))) - {"base"})


class Gate:
    """Holds up the calls that it is put before."""

    def __init__(self):
        self.is_reached, self._open = False, asyncio.Event()
        self.open = self._open.set

    async def __call__(self):
        self.is_reached = True
        await self._open.wait()


async def disk_full():
    raise DiskFull("The host's disk is full.")


async def _migrated(directory):
    """Once for all tests, as it takes longer than most of them."""
    if not (path := directory / "migrated.db").exists():
        database = SqliteDatabase(path)
        await database.migrate()
        await database.close()
    return path


@pytest.fixture
async def world(tmp_path, tmp_path_factory, monkeypatch):
    database = Outages(shutil.copy(await _migrated(tmp_path_factory.getbasetemp()), tmp_path / "state.db"))
    await database.run(register_base, "a", "base", SIZE)
    await database.run(snapshots.finish, "base", durable=True)
    world = World(database)
    for name in world.hosts:
        await database.run(hosts.add, name, HostState.READY)
    for module in (keeper, arrivals):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=world.clock))
    monkeypatch.setattr(lifecycle_module, "SETTLE_POLL_S", 0.002)
    monkeypatch.setattr(drains, "POLL_S", 0.01)
    monkeypatch.setattr(drains, "RETRY_S", 0.05)
    monkeypatch.setattr(checkpoints, "RETRY_S", 0.01)
    monkeypatch.setattr(jobs, "log_failure", lambda what, error, **_: world.failures.append(error))
    await world.start_replica()
    yield world
    database.is_down = False
    await world.crash()
    await database.close()
    assert not world.ran_twice
