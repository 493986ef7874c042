"""Replicas in front of hosts, when one of either falls silent. The agents are stand-ins, which stall on cue."""

import asyncio
import json
import os
import sys

import pytest
from sqlalchemy import select

from controlplane import policies
from controlplane.db import catalogue, hosts, replicas, sandboxes, schema
from controlplane.fleet.heartbeat import watcher_for
from controlplane.fleet.members import HostState
from controlplane.states import State
from ramet.blame import End
from ramet.config import load_settings
from ramet.errors import HostUnreachable, RametError, SetupError
from ramet.network_policy import NetworkPolicy
from ramet.remote_agent import NotSent
from ramet.traffic_wire import FRAME
from ramet.wire import Ended
from tests.standins import FACTS, Cluster, until


@pytest.fixture
async def cluster(tmp_path, postgres):
    async with Cluster(tmp_path, postgres.new_database()) as cluster:
        yield cluster


async def reconciled(host):
    """Returns once a whole visit has begun and ended."""
    before = host.reports
    await until(lambda: host.reports > before + 2)


async def is_in(cluster, row, state):
    return (await cluster.row(row)).state == state


def test_polling_too_rare_to_show_life_is_refused(monkeypatch):
    monkeypatch.setenv("RAMET_POLL_INTERVAL_S", "4")
    with pytest.raises(SetupError, match=r"RAMET_POLL_INTERVAL_S=4: .* RAMET_REPLICA_SILENT_S, which is 10"):
        load_settings()
    monkeypatch.setenv("RAMET_REPLICA_SILENT_S", "12")
    assert load_settings().poll_interval_s == 4


def test_a_replica_that_goes_moves_only_its_own_hosts():
    names = [f"host-{number}" for number in range(1000)]
    before, after = ({name: watcher_for(name, live) for name in names} for live in ("abcd", "abc"))
    assert {before[name] for name in names if before[name] != after[name]} == {"d"}
    assert all(200 < list(before.values()).count(replica) < 300 for replica in "abcd")


@pytest.mark.slow
async def test_a_replicas_work_and_hosts_are_its_own_until_it_dies(cluster):
    doomed, heir = await cluster.replica(), await cluster.replica()
    name = next(name for name in "abcdefghijklmnopqrstuvwxyz" if watcher_for(name, [doomed.id, heir.id]) == heir.id)
    other = next(name for name in "abcdefghijklmnopqrstuvwxyz" if watcher_for(name, [doomed.id, heir.id]) == doomed.id)
    host, _ = await cluster.hosts(name, other)
    await until(lambda: (doomed.fleet.watched, heir.fleet.watched) == ({other}, {name}))
    await until(lambda: heir.fleet.members[other].facts == FACTS)

    doomed.busy.update(["held", "dropped"])
    held, dropped = [
        await cluster.sandbox(host, State.STARTING, id=n, worker_id=doomed.id) for n in ("held", "dropped")
    ]
    await reconciled(host)
    assert await is_in(cluster, dropped, State.STARTING)
    del doomed.busy["dropped"]
    await until(lambda: is_in(cluster, dropped, State.ENDED))
    assert await is_in(cluster, held, State.STARTING)

    await doomed.background.close()
    await until(lambda: heir.fleet.watched == {name, other})
    await until(lambda: is_in(cluster, held, State.ENDED))


@pytest.mark.slow
async def test_a_blackholed_host_hangs_nothing_is_not_judged_and_loses_its_stale_vms_once_healed(cluster):
    plane = await cluster.replica()
    cut, sound = await cluster.hosts("cut", "sound")
    kept, moved = await cluster.sandbox(cut), await cluster.sandbox(cut)
    async with plane.http.stream("POST", "/process.Process/Start", headers={"e2b-sandbox-id": kept.id}) as stream:
        chunks = stream.aiter_bytes()
        assert await anext(chunks) == FRAME.pack(0, 2) + b"{}"
        cut.wire.cut = True
        with pytest.raises(HostUnreachable, match="Host cut"):
            await plane.fleet.host("cut").delete_snapshot("any")
        ending = b"".join([chunk async for chunk in chunks])
    assert ending[0] == 2 and "[platform:host_unreachable]" in json.loads(ending[5:])["error"]["message"]
    with pytest.raises(NotSent):
        await plane.fleet.host("cut").report()
    await until(lambda: not plane.fleet.answers("cut"))
    assert (await plane.http.get("/files", headers={"e2b-sandbox-id": kept.id})).status_code == 503

    sound.run(await plane.database.run(sandboxes.change, moved, host_id="sound"))
    died = await cluster.sandbox(sound)
    sound.ended[died.id] = Ended(epoch=1, reason="its VM died", end=End.VM_LOST)
    del sound.running[died.id]
    await until(lambda: is_in(cluster, died, State.ENDED))
    assert (await cluster.row(died)).end == End.VM_LOST
    cut.wire.cut = False
    await until(lambda: list(cut.running) == [kept.id])
    assert await is_in(cluster, kept, State.RUNNING) and await is_in(cluster, moved, State.RUNNING)


async def test_a_snapshot_is_collected_only_once_no_live_replica_holds_it(cluster):
    plane = await cluster.replica(replica_silent_s=600)
    (host,) = await cluster.hosts("one")
    await plane.background.close()
    await plane.database.run(replicas.beat, "plane-other")
    held, left = await cluster.snapshot("one", worker_id="plane-other"), await cluster.snapshot("gone", durable=True)
    await plane.collector.collect([held])
    await plane.collector.sweep(leads=True)
    assert host.deleted == [left]

    host.busy.append("being-captured")
    await plane.database.run(replicas.bury, {"plane-other": None})
    await plane.collector.sweep(leads=True)
    assert host.deleted == [left]
    with pytest.raises(RametError):  # The replica was only slow, and now goes on.
        await plane.database.run(catalogue.tag, "default", None, held, None)
    host.busy.clear()
    await plane.collector.sweep(leads=False)
    assert host.deleted == [left, held]
    assert not {held, left} & await plane.database.read(lambda db: set(db.scalars(select(schema.snapshots.c.id))))


async def test_two_replicas_change_a_network_one_after_the_other(cluster):
    planes = [await cluster.replica(), await cluster.replica()]
    (host,) = await cluster.hosts("one")
    row, wanted = await cluster.sandbox(host), [NetworkPolicy(deny_out=(f"192.0.2.{n}",)) for n in (1, 2)]
    host.gate.clear()
    first = asyncio.create_task(policies.change(planes[0], row, wanted[0]))
    await until(lambda: host.policies)
    second = asyncio.create_task(policies.change(planes[1], row, wanted[1]))
    await asyncio.wait([second], timeout=0.5)
    assert host.policies == wanted[:1]
    host.gate.set()
    assert await first and await second
    row = await cluster.row(row)
    assert (host.policies, row.network, row.network_unconfirmed) == (wanted, wanted[1], False)


async def ramet_host(cluster, *arguments):
    variables = {"E2B_API_URL": cluster.planes[0].url, "RAMET_ADMIN_KEY_FILE": str(cluster.directory / "admin")}
    pipes = {
        "stdin": asyncio.subprocess.DEVNULL,
        "stdout": asyncio.subprocess.PIPE,
        "stderr": asyncio.subprocess.STDOUT,
    }
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "ramet", "host", *arguments, env=os.environ | variables, **pipes
    )
    output = (await process.communicate())[0].decode()
    return process.returncode, output


@pytest.mark.slow
async def test_the_operator_cordons_a_host_and_is_told_what_its_removal_loses(cluster):
    plane = await cluster.replica()
    gone, other = await cluster.hosts("gone", "other")
    assert (await plane.http.get("/admin/v1/hosts", headers={"x-api-key": cluster.api_key})).status_code == 401
    assert (await ramet_host(cluster, "cordon", "other", "--reason", "new disks"))[0] == 0
    await until(lambda: plane.fleet.members["other"].state == HostState.CORDONED)
    assert "new disks" in (await ramet_host(cluster, "list"))[1]
    assert (await ramet_host(cluster, "uncordon", "other"))[0] == 0
    await until(lambda: plane.fleet.members["other"].is_usable)

    running = await cluster.sandbox(gone)
    gone.wire.cut = True
    await until(lambda: not plane.fleet.answers("gone"))
    plane.busy.update(names := ["snap-local", "snap-stored", "snap-pausing"])
    for name in names:
        await cluster.snapshot("gone", id=name)
    other.snapshots.update(names[1:])
    local, stored = [await cluster.sandbox(gone, State.PAUSED, snapshot_id=name) for name in names[:2]]
    pausing = await cluster.sandbox(gone, State.PAUSING, next_snapshot_id="snap-pausing")

    status, output = await ramet_host(cluster, "remove", "gone")
    assert status == 1 and "--yes" in output and await is_in(cluster, running, State.RUNNING)
    assert [row.id in output for row in (running, local, stored, pausing)] == [True, True, False, False]
    assert (await ramet_host(cluster, "remove", "gone", "--yes"))[0] == 0
    assert (await cluster.row(running)).end == End.HOST_LOST and await is_in(cluster, pausing, State.PAUSED)

    gone.wire.cut = False
    await until(lambda: not gone.running)
    assert (await plane.database.read(hosts.get, "gone")).state == HostState.CORDONED
