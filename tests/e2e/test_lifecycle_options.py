"""Pausing on timeout, retention, files without memory, sizes, idempotency keys, metrics and logs."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxState

from ramet.blame import blame_of
from tests.e2e.helpers import count, fork, listed, out, start_counter
from tests.server import eventually


def boot_id(sandbox):
    return out(sandbox, "cat /proc/sys/kernel/random/boot_id")


def test_a_timeout_pauses_a_sandbox_and_its_forks_if_they_are_to_be_kept(ramet):
    parent = Sandbox.create(lifecycle={"on_timeout": "pause", "paused_retention": 7200})
    start_counter(parent)
    assert count(parent) == 1
    (child,) = fork(parent)
    for sandbox in (parent, child):
        sandbox.set_timeout(0)
        eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED, "the pause")  # noqa: B023
        info = sandbox.get_info()
        assert (info.lifecycle["on_timeout"], info.lifecycle["paused_retention"]) == ("pause", 7200)
        assert timedelta(hours=1) < info.paused_expires_at - datetime.now(UTC) <= timedelta(hours=2)
        assert (count(sandbox.connect()), sandbox.get_info().paused_expires_at) == (2, None)


def test_a_pause_is_deleted_when_its_retention_runs_out(ramet):
    sandbox = Sandbox.create(lifecycle={"paused_retention": 3600})
    sandbox.pause()
    assert ramet.files("snap-*")
    sandbox.set_paused_retention(None)
    assert sandbox.get_info().paused_expires_at is None
    ramet.http("PUT", f"/sandboxes/{sandbox.sandbox_id}/paused-retention", json={"pausedRetentionSeconds": 1})
    eventually(lambda: not listed(), "the sandbox to be deleted")
    with pytest.raises(SandboxNotFoundException):
        sandbox.connect()
    assert blame_of(ramet.http("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["message"])[1] == "sandbox_expired"
    eventually(lambda: not ramet.files("snap-*"), "its files to go")


def test_files_can_be_kept_without_memory_and_booted_at_another_size(ramet, sandbox):
    first_boot, pid = boot_id(sandbox), start_counter(sandbox)
    out(sandbox, "echo unsynced >one")
    snapshot = sandbox.create_snapshot(mode="filesystem")
    assert count(sandbox) == 1
    out(sandbox, "echo later >two")

    sandbox.pause()
    with pytest.raises(SandboxException, match="Restored memory keeps its size"):
        sandbox.connect(on_resume={"memory_mb": 1024})
    assert count(sandbox.connect()) == 2

    sandbox.pause(mode="filesystem")
    assert ramet.http("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["pauseMode"] == "filesystem"
    sandbox.connect(on_resume={"memory_mb": 768})
    assert (out(sandbox, "cat one two"), sandbox.get_info().memory_mb) == ("unsynced\nlater", 768)
    assert boot_id(sandbox) != first_boot and pid not in [process.pid for process in sandbox.commands.list()]
    assert int(out(sandbox, "awk '/MemTotal/ {print $2}' /proc/meminfo")) > 600_000

    larger = Sandbox.create(snapshot.snapshot_id, metadata={"ramet.disk_mb": "20480"})
    assert out(larger, "cat one; ls two 2>/dev/null || true") == "unsynced"
    (child,) = fork(larger)
    assert 19_000 < int(out(child, "df -m --output=size / | tail -1")) <= 20_480


def test_an_idempotency_key_makes_one_sandbox_however_often_it_is_sent(ramet):
    with pytest.raises(Exception, match="MiB of memory"):
        Sandbox.create(idempotency_key="once", memory_mb=1 << 20)
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: Sandbox.create(idempotency_key="once"), range(4)))
    assert [out(sandbox, "hostname") for sandbox in made] == listed() * 4
    with pytest.raises(SandboxException, match="idempotency_request_mismatch"):
        Sandbox.create(idempotency_key="once", envs={"A": "b"})
    assert len(fork(made[0], 2)) == 2


def test_the_first_metric_is_of_the_present_and_not_of_the_time_since_boot(sandbox):
    out(sandbox, "timeout 3 sh -c 'while :; do :; done'; true")
    (child,) = fork(sandbox)
    out(child, "true")
    assert child.get_metrics()[0].cpu_used_pct < 50


def test_metrics_follow_the_workload_and_logs_outlast_the_sandbox(ramet, sandbox):
    (idle,) = sandbox.get_metrics()
    assert (idle.cpu_count, 400 << 20 < idle.mem_total < 512 << 20, idle.disk_total > 7 << 30) == (1, True, True)
    out(sandbox, "head -c 32M /dev/zero | tee /dev/shm/held >written; sync")
    spinning = sandbox.commands.run("while :; do :; done", background=True)
    busy = eventually(lambda: [metric for metric in sandbox.get_metrics() if metric.cpu_used_pct > 80])[-1]
    assert busy.disk_used - idle.disk_used >= 32 << 20
    assert busy.mem_used - idle.mem_used >= 24 << 20
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []
    latest = ramet.http("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},nobody").json()["sandboxes"]
    assert list(latest) == [sandbox.sandbox_id]

    spinning.kill()
    sandbox.kill()
    lines = ramet.http("GET", f"/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
    messages = [json.loads(line["line"])["message"] for line in lines]
    assert (messages[0], blame_of(messages[-1])) == ("Started", ("workload", "sandbox_killed"))
    found = ramet.http("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?direction=backward&limit=1").json()["logs"]
    assert [entry["message"] for entry in found] == messages[-1:]
