"""`ramet upgrade offer` and `check`. The engines' programs are stand-ins that print a version."""

import asyncio
import io
import json
import os
import sys

import pytest
import typer

from controlplane.db import catalogue, hosts, revisions, sandboxes
from controlplane.db.opening import open_database
from controlplane.db.sandbox_row import SandboxRow
from controlplane.names import Reference
from controlplane.states import State
from hostagent import classes, parts
from hostagent.engines import qemu
from hostagent.engines.firecracker import engine as firecracker
from hostagent.machine import MachineRecord
from hostagent.offer import offer
from hostagent.records import RunRecord, RunRecords
from hostagent.snapshots.manifest import Layer, Workload
from ramet.cli import upgrade
from ramet.config import Settings
from ramet.errors import InvalidRequest, SetupError
from ramet.ids import new_id
from ramet.network_policy import NetworkPolicy
from ramet.wire import HostFacts
from tests.contract.test_database import later_release
from tests.standins import FACTS, SIZE
from tests.unit.test_firecracker_requests import install

OLD, PATCHED, NEW = ("1.17.0", "11.0.0"), ("1.17.1", "11.0.0"), ("1.18.0", "12.0.0")


class World:
    def __init__(self, directory, database):
        self.directory, self.database = directory, database

    def settings(self, *installed, **more):
        (programs := self.directory / new_id()).mkdir()
        for each in installed:
            install(programs, *each)
        engine = {"engine": "firecracker", "disks": "overlaybd", "uplink": "none"} if installed else {"accel": "tcg"}
        return Settings(home=self.directory / "agent", firecracker_dir=programs, **engine | more)

    async def offer(self, *installed, **more):
        return await offer(self.settings(*installed, **more))

    async def host(self, name, offered):
        await self.database.run(hosts.add, name, "ready")
        facts = HostFacts(**FACTS.model_dump() | offered.abilities.model_dump())
        await self.database.run(hosts.record, (), 0, {name: facts})

    async def snapshot(self, made_by, memory=True):
        kind = {"host_class": made_by.abilities.host_class if memory else None}
        kind["disk_format"] = made_by.abilities.disk_format
        await self.database.run(catalogue.add_snapshot, name := new_id("snap-"), "default", "a", SIZE, memory, **kind)
        return name

    async def paused(self, name, made_by, memory=True):
        unset = dict.fromkeys(("template_name", "parent_id", "next_snapshot_id", "end_reason"))
        values = {"id": name, "team_id": "default", "host_id": "a", "template_id": "base", "access_token": ""}
        values |= {"state": State.PAUSED, "epoch": 1, "metadata": {}, "started_at": 0, "ends_at": 0}
        row = SandboxRow(snapshot_id=await self.snapshot(made_by, memory), **unset | values | SIZE.model_dump())
        await self.database.run(sandboxes.add, [row])

    async def running(self, name, settings):
        """This process stands for its VM."""
        engine = await parts.idle_engine(settings, self.directory / "scratch", None)
        machine = MachineRecord(
            resources=SIZE,
            host_class=classes.this_host(engine.identity),
            pid=os.getpid(),
            disk_format=settings.disks,
            upper=Layer(id="upper"),
            vm="",
            slot=0,
            disk="",
            disk_layers=(),
            staged=None,
            memory_layers=(),
        )
        same = {"epoch": 1, "access_token": "", "origin": "", "workload": Workload(), "network": NetworkPolicy()}
        RunRecords(settings.home / "host" / "runs").write(RunRecord(id=name, machine=machine, **same))


@pytest.fixture
def database_kind():
    return "sqlite"


@pytest.fixture
async def world(request, tmp_path, monkeypatch, database_kind):
    monkeypatch.setenv("RAMET_HOME", str(tmp_path))
    if database_kind == "postgresql":
        monkeypatch.setenv("RAMET_DATABASE_URL", request.getfixturevalue("postgres").new_database())
    async with open_database(Settings()) as database:
        yield World(tmp_path, database)


@pytest.fixture
def check(monkeypatch, capsys):
    """Gives the command's exit status and all that it printed."""

    async def run(stdin=None, **offers):
        stdin = json.dumps({name: each.model_dump() for name, each in offers.items()}) if stdin is None else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            await asyncio.to_thread(upgrade.check)
        except typer.Exit as end:
            return end.exit_code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("database_kind", ["sqlite", "postgresql"])
async def test_a_pause_is_stranded_with_the_last_host_that_reads_it(world, check):
    old, new = await world.offer(OLD), await world.offer(NEW)
    for name in "ab":
        await world.host(name, old)
    await world.paused("with-memory", old)
    await world.paused("files-alone", old, memory=False)
    await world.paused("stranded-already", new.model_copy(update={"abilities": FACTS}))
    await world.database.run(catalogue.tag, "default", Reference(None, "kept", None), await world.snapshot(old), None)

    for fine in (
        {},
        {"a": new},
        {"a": new, "b": await world.offer(PATCHED)},
        {"a": new, "b": await world.offer(OLD, NEW)},
    ):
        assert (await check(**fine))[0] == 0
    status, output = await check(a=new, b=new, mistyped=old)
    assert status == 3 and "no host 'mistyped'" in output
    assert [line.strip() for line in output.splitlines() if line.startswith(" ")] == [
        "default/with-memory",
        "default/kept:default",
    ]
    assert "firecracker snapshot format was 11.0.0 and this host's would be 12.0.0" in output


async def test_a_rollback_strands_what_only_the_later_firecracker_reads(world, check):
    await world.host("local", both := await world.offer(OLD, NEW))
    await world.paused("before", old := await world.offer(OLD))
    assert (await check(any_name=old))[0] == 0
    await world.paused("since", both)
    status, output = await check(any_name=old)
    assert status == 3 and "default/since" in output and "default/before" not in output


@pytest.mark.parametrize(
    ("part", "name", "value", "words"),
    [
        (classes, "GUEST_PROTOCOLS", (2,), "guest protocol was 1 and this host's would be 2"),
        (classes, "GUEST_PROTOCOLS", (2, 1), None),
        (classes, "SNAPSHOT_FORMATS", ("2.1.1",), "snapshot format was 1.1.1 and this host's would be 2.1.1"),
        (classes, "SNAPSHOT_FORMATS", ("2.1.1", "1.1.1"), None),
        (firecracker, "MACHINE_VERSION", 2, "machine version was 1 and this host's would be 2"),
    ],
)
async def test_a_release_offers_only_the_formats_that_it_reads(world, check, monkeypatch, part, name, value, words):
    await world.host("a", old := await world.offer(OLD))
    await world.paused("one", old)
    await world.paused("files-alone", old, memory=False)
    monkeypatch.setattr(part, name, value)
    status, output = await check(a=await world.offer(OLD))
    assert (status == 3 and words in output) if words else status == 0
    assert ("files-alone" in output) == (value == ("2.1.1",))


async def test_qemus_minor_version_counts_and_so_does_the_disk_format(world, check, monkeypatch):
    async def with_qemu(version):
        async def installed_version(arch):
            return version

        monkeypatch.setattr(qemu, "installed_version", installed_version)
        return await world.offer()

    await world.host("a", old := await with_qemu("7.2.1"))
    await world.paused("with-memory", old)
    await world.paused("files-alone", old, memory=False)
    assert (await check(a=await with_qemu("7.2.9")))[0] == 0
    output = (await check(a=await with_qemu("10.0.2")))[1]
    assert "engine was qemu 7.2 and this host's would be qemu 10.0" in output and "files-alone" not in output
    output = (await check(a=await world.offer(OLD)))[1]
    assert "(2): its disk is qcow2, and a would use overlaybd" in output


async def test_running_sandboxes_are_reported_and_the_agents_home_is_left_alone(world, check):
    await world.host("a", await world.offer(OLD))
    await world.running("one", world.settings(OLD))
    runs = world.directory / "agent" / "host" / "runs"
    (runs / "earlier-boot").mkdir()
    files = set(runs.parent.rglob("*"))
    assert (await check(a=await world.offer(OLD, NEW)))[0] == 0

    status, output = await check(a=await world.offer())
    assert status == 3 and "a could not adopt (1): it still runs on firecracker with overlaybd disks" in output
    status, output = await check(a=await world.offer(NEW))
    assert status == 3 and "could not fork, move or resume (1)" in output
    next(runs.glob("*/one")).write_text('{"ramet_run": 99}')
    status, output = await check(a=await world.offer(OLD))
    assert status == 3 and "format version 99" in output
    assert set(runs.parent.rglob("*")) == files


@pytest.mark.parametrize("database_kind", ["sqlite", "postgresql"])
async def test_check_migrates_nothing_and_refuses_tables_that_it_cannot_run_on(world, check, tmp_path, monkeypatch):
    await world.host("a", old := await world.offer(OLD))
    revision = await world.database.read(revisions.usable_revision)
    with monkeypatch.context() as patch:
        patch.setattr(revisions, "MIGRATIONS", later_release(tmp_path / "later", False))
        assert (await check(a=old))[0] == 0
        assert await world.database.read(revisions.usable_revision) == revision
        await world.database.migrate()
    with pytest.raises(SetupError, match="cannot run on them"):
        await check(a=old)


async def test_bad_input_and_a_missing_database_are_named(check, tmp_path, monkeypatch, postgres):
    monkeypatch.setenv("RAMET_HOME", str(tmp_path))
    for stdin in ("", "[]", "{", '{"a": "text"}', '{"a": {}}', '{"a": {"ramet_offer": 2}}'):
        with pytest.raises(InvalidRequest, match="Give one JSON object"):
            await check(stdin)
    with pytest.raises(SetupError, match="There is no database"):
        await check("{}")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv("RAMET_DATABASE_URL", url := postgres.new_database())
    assert (await check("{}"))[0] == 0
    assert postgres.sql("SELECT * FROM pg_tables WHERE schemaname = 'public'", url) == []
