"""How control planes choose a cluster's base template and run its builds. The hosts here are scripts."""

import asyncio
from dataclasses import replace

import pytest

from controlplane.base_template import BaseTemplateTracker
from controlplane.db import build_logs, builds, catalogue, replicas, snapshots
from controlplane.db.builds import Recipe
from controlplane.db.database import SqliteDatabase
from controlplane.fleet.members import Fleet, HostState
from controlplane.plane import Plane
from controlplane.templates import building
from controlplane.templates.dispatcher import Dispatcher
from ramet.build_wire import BuildStatus
from ramet.config import Settings
from ramet.errors import HostUnreachable, NotFound
from ramet.wire import BaseTemplate, HostFacts, LogLine, Resources, SnapshotStatus

SIZE = Resources(cpu_count=1, memory_mb=512, disk_mb=1024)
SETTINGS = Settings(build_host_wait_s=0.2, concurrent_builds=2, poll_interval_s=0.02)
SIZES = dict.fromkeys(("cpu_count", "memory_mb", "promisable_mb", "spare_mb", "max_sandboxes"), 4096)
FACTS = HostFacts(host_class="class", disk_format="qcow2", **SIZES)


class ScriptedHost:
    def __init__(self, name):
        self.id, self.recipe, self.is_away, self.told = name, "one", False, None
        self.jobs, self.finishes = set(), True

    def _answer(self):
        if self.is_away:
            raise HostUnreachable("away")

    async def base_template(self):
        self._answer()
        return BaseTemplate(snapshot_id=f"own-base-{self.recipe}-{self.id}", resources=SIZE)

    async def snapshot_status(self, _):
        return SnapshotStatus(durable=True, disk_format="qcow2")

    async def delete_snapshot(self, _):
        self._answer()

    async def call(self, method, path, message=None):
        self._answer()
        job, _, query = path.partition("?")
        if path.endswith("/membership"):
            self.told = message
        elif method == "PUT":
            self.jobs.add(job)
        elif method == "DELETE":
            self.jobs.discard(job)
        elif method == "GET":
            if job not in self.jobs:
                raise NotFound(job)
            logs = [LogLine(at=1, level="info", message=f"on {self.id}")] if "offset=0" in query else []
            state = "ready" if self.finishes else "building"
            return BuildStatus(state=state, logs=logs, resources=SIZE).model_dump_json()
        return b""


class World:
    def __init__(self, database):
        self.database, self.hosts, self.planes = database, {name: ScriptedHost(name) for name in "abc"}, []
        self.fleet = Fleet(*self.hosts.values(), is_cluster=True)
        for name in self.hosts:
            self.change(name, facts=FACTS)

    def change(self, name, **changes):
        self.fleet.members[name] = replace(self.fleet.members[name], **changes)
        self.hosts[name].is_away = not self.fleet.members[name].answers

    async def replica(self, *, builds=False):
        self.planes.append(plane := Plane(self.database, self.fleet, SETTINGS))
        await self.database.run(replicas.beat, plane.id)
        if builds:
            plane.background.start("starting builds", Dispatcher(plane).run())
        return plane

    async def base(self):
        """After two replicas have heard from every host that answers."""
        for _ in range(2):
            for plane in self.planes:
                tracker = BaseTemplateTracker(plane)
                await asyncio.gather(*(tracker.refresh(host) for host in self.hosts.values() if not host.is_away))
            await asyncio.gather(*(plane.background.wait() for plane in self.planes))
        base = (await self.database.run(catalogue.resolve, "default", "base")).snapshot_id
        assert {host.told.base_id for host in self.hosts.values() if not host.is_away} == {base}
        return base

    async def build(self, name, from_template=None):
        _, row = await self.database.run(building.request, SETTINGS, "default", name, [], building.Size())
        recipe = Recipe(image=None if from_template else "a.test/b")
        await self.database.run(building.start, SETTINGS, row.id, recipe, from_template, None)
        return row

    async def until(self, row, condition=lambda row: row.has_ended and not row.snapshot_id):
        async with asyncio.timeout(60):
            while not condition(row := await self.database.run(builds.get, row.id)):
                await asyncio.sleep(0.01)
        return row

    async def log(self, row):
        return [line.message for line in await self.database.run(build_logs.from_offset, row.id, "debug", 0, 9)]


@pytest.fixture
async def world(tmp_path, monkeypatch):
    monkeypatch.setattr("controlplane.templates.jobs.LOG_BATCH_S", 0.02)
    world = World(SqliteDatabase(tmp_path / "state.db"))
    await world.database.migrate()
    yield world
    for plane in world.planes:
        await plane.background.close()
    await world.database.close()


async def test_base_is_one_template_and_changes_once_in_a_rolling_upgrade(world):
    await world.replica(), await world.replica()
    first = await world.base()
    for name in "ab":
        world.hosts[name].recipe = "two"
        assert await world.base() == first
    world.hosts["c"].recipe = "two"
    second = await world.base()
    assert (first.split("-")[1], second.split("-")[1]) == ("one", "two")
    assert await world.database.run(snapshots.get, first) is None

    # The whole cluster restarts, and a host that has missed the upgrade is up first.
    world.hosts["c"].recipe = "one"
    world.change("a", answers=False), world.change("b", answers=False)
    assert await world.base() == second


async def test_a_template_goes_back_to_its_host_unless_that_is_busy_or_cordoned(world):
    await world.replica(builds=True), await world.replica(builds=True)
    (usual,) = {(await world.until(await world.build("app"))).host_id for _ in range(4)}
    stored = await world.database.run(lambda db: snapshots.get(db, catalogue.resolve(db, "default", "app").snapshot_id))
    assert (stored.durable, stored.disk_format) == (True, "qcow2")
    world.change(usual, state=HostState.CORDONED)
    assert (await world.until(await world.build("app"))).host_id != usual
    world.change(usual, state=HostState.READY)
    world.hosts[usual].finishes = False
    rows = [await world.until(await world.build("app"), lambda row: row.host_id) for _ in range(3)]
    assert [row.host_id == usual for row in rows] == [True, True, False]


async def test_a_dead_replicas_build_is_taken_over_and_logged_once(world):
    for host in world.hosts.values():
        host.finishes = False
    first = await world.replica(builds=True)
    row = await world.until(await world.build("app"), lambda row: row.log_count)
    second = await world.replica(builds=True)
    assert await world.database.run(builds.held, second.id) == {}
    # It is only taken for dead, and goes on.
    await world.database.run(replicas.bury, {first.id: None})
    await world.until(row, lambda row: row.worker_id == second.id)
    world.hosts[row.host_id].finishes = True
    row = await world.until(row)
    assert (row.state, row.attempts, await world.log(row)) == ("ready", 1, [f"on {row.host_id}"])
    assert not world.hosts[row.host_id].jobs


async def test_a_build_whose_host_is_lost_is_run_again_elsewhere(world):
    for host in world.hosts.values():
        host.finishes = False
    await world.replica(builds=True)
    lost = (row := await world.until(await world.build("app"), lambda row: row.log_count)).host_id
    world.change(lost, answers=False)
    for host in world.hosts.values():
        host.finishes = True
    row = await world.until(row)
    note = f"Host {lost} was lost during the build. The build will be run again."
    assert (row.state, await world.log(row)) == ("ready", [f"on {lost}", note, f"on {row.host_id}"])


async def test_a_build_that_no_host_can_open_fails_by_name_and_holds_up_no_other(world):
    await world.replica(builds=True)
    await world.until(await world.build("app"))
    for name in world.hosts:
        world.change(name, facts=FACTS.model_copy(update={"disk_format": "overlaybd"}))
    child, other = await world.build("child", from_template="app"), await world.build("other")
    assert "RAMET_DISKS=qcow2" in (await world.until(child)).failure.message
    assert (await world.until(other)).state == "ready"
