"""A host that is short of memory, and what it shows of where its time goes."""

import json
import re

import httpx
import pytest
from e2b import Sandbox, SandboxState

from ramet.cli.bench.footprint import cached_mb
from ramet.wire import AGENT_PREFIX, AGENT_TOKEN_HEADER
from tests.e2e.conftest import point_sdk_at, remove_everything
from tests.e2e.helpers import count, fork, out, start_counter
from tests.host.helpers import record_of, short_of_memory
from tests.installed import ON_HOST
from tests.server import eventually, free_port, running_services

pytestmark = pytest.mark.skipif(ON_HOST, reason="it needs a Ramet with settings of its own")

COMES_BACK = {"on_timeout": "pause", "auto_resume": True}


@pytest.fixture(scope="module")
def running(base_image, tmp_path_factory):
    directory, logged = tmp_path_factory.mktemp("dense"), {"log_format": "json", "log_level": "debug"}
    with running_services(
        directory, logged, monitor_port=free_port(), sandbox_cache_mb=8, **short_of_memory() | logged
    ) as services:
        yield services


@pytest.fixture
def services(running, monkeypatch):
    point_sdk_at(running, monkeypatch)
    yield running
    remove_everything()


def call_agent(services, method, path, **options):
    url = f"http://127.0.0.1:{services.agent.port}{AGENT_PREFIX}{path}"
    headers = {AGENT_TOKEN_HEADER: services.token_file.read_text()}
    return httpx.request(method, url, headers=headers, trust_env=False, timeout=60, **options)


def test_only_idle_sandboxes_that_traffic_resumes_are_paused_for_memory(services):
    plain, expiring = Sandbox.create(), Sandbox.create(lifecycle=COMES_BACK | {"paused_retention": 5})
    heard = Sandbox.create(lifecycle=COMES_BACK)
    waiting = heard.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    # The last, so that the others have been idle for longer.
    idle = Sandbox.create(lifecycle=COMES_BACK)
    start_counter(idle)
    assert count(idle) == 1

    eventually(lambda: idle.get_info().state == SandboxState.PAUSED, "the pause", 120)
    idlers = call_agent(services, "GET", "/report").json()["shortage"]["idlers"]
    assert {idler["id"] for idler in idlers} == {plain.sandbox_id, expiring.sandbox_id}
    assert all(idler["private_mb"] > 0 for idler in idlers)
    assert [each.get_info().state for each in (plain, expiring, heard)] == [SandboxState.RUNNING] * 3
    assert count(idle) == 2
    waiting.send_stdin("unbroken\n")
    assert waiting.wait().stdout == "unbroken\n"

    # A request has come between the host's report and the pause.
    assert out(plain, "echo back") == "back"
    late = {"epoch": 1, "snapshot_id": "snap-late", "purpose": "pause", "only_if_idle": True}
    refusal = call_agent(services, "POST", f"/sandboxes/{plain.sandbox_id}/captures", json=late)
    assert (refusal.status_code, "idle no longer" in refusal.text) == (409, True)


def test_the_hosts_cache_of_what_a_sandbox_writes_is_bounded(services):
    sandbox = Sandbox.create()
    upper = services.agent.home / "host/layers" / record_of(services.agent, sandbox)["upper"]["id"]
    digest = out(sandbox, "yes | head -c 32M | tee file | md5sum; sync")
    assert upper.stat().st_size > 32 << 20
    eventually(lambda: cached_mb(upper) < 8, "the cache to be dropped")
    assert out(sandbox, "dd if=file iflag=direct bs=1M status=none | md5sum") == digest


def test_each_operation_tells_its_phases_in_the_log_and_in_metrics(services):
    sandbox = Sandbox.create()
    fork(sandbox)
    sandbox.create_snapshot()
    sandbox.pause()
    sandbox.connect().kill()

    lines = [json.loads(line) for each in (services.plane, services.agent) for line in each.output().split("\n")[:-1]]
    told = {(line["service"], line["operation"]): line for line in lines if line["event"] == "phases"}
    operations = ("create", "fork", "snapshot", "pause", "resume", "kill")
    assert {(service, each) for service in ("controlplane", "hostagent") for each in operations} < set(told)
    for line in told.values():
        assert sum(line["phases_ms"].values()) == pytest.approx(line["ms"], abs=1)
    captured = told["hostagent", "fork"]
    assert list(captured["phases_ms"]) == [
        "queue",
        "prepare",
        "sync",
        "freeze",
        "stop",
        "save",
        "seal",
        "wake",
        "layer",
        "rest",
    ]
    assert captured["request_id"] == told["controlplane", "fork"]["request_id"]
    assert captured["sandbox"] == sandbox.sandbox_id

    metrics = httpx.get(f"http://127.0.0.1:{services.agent.settings['monitor_port']}/metrics", trust_env=False).text
    counted = re.findall(r'ramet_phase_seconds_count\{operation="fork",phase="(\w+)",service="hostagent"\} 1', metrics)
    assert counted == list(captured["phases_ms"]) and "\nramet_stop_seconds_count 2" in metrics


def test_children_do_not_each_write_out_what_their_parent_had_left_unwritten(services):
    parent = Sandbox.create()
    digest = out(parent, "head -c 16M /dev/urandom | tee file | md5sum")
    (child,) = fork(parent)
    assert out(child, "sync; dd if=file iflag=direct bs=1M status=none | md5sum") == digest
    upper = services.agent.home / "host/layers" / record_of(services.agent, child)["upper"]["id"]
    assert upper.stat().st_size < 8 << 20
