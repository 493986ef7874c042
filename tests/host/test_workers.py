"""An agent whose workers carry its sandboxes' traffic."""

import os
import re
import signal
from contextlib import contextmanager

import httpx
import pytest
from e2b import Sandbox, SandboxState, TimeoutException

from ramet.blame import blame_of
from ramet.client import Ramet
from tests.e2e.conftest import point_sdk_at, remove_everything
from tests.e2e.helpers import count, fork, out, start_counter
from tests.host.helpers import short_of_memory
from tests.installed import ON_HOST
from tests.server import eventually, free_port, is_alive, running_services

pytestmark = pytest.mark.skipif(ON_HOST, reason="it needs an agent with settings of its own")

COMES_BACK = {"on_timeout": "pause", "auto_resume": True}


@pytest.fixture(scope="module")
def running(base_image, tmp_path_factory):
    directory = tmp_path_factory.mktemp("workers")
    with running_services(directory, agent_workers=2, monitor_port=free_port(), max_chain_depth=3) as services:
        yield services


@pytest.fixture
def services(running, monkeypatch):
    point_sdk_at(running, monkeypatch)
    yield running
    remove_everything()


def workers_of(agent):
    return [each for each in agent.descendants() if is_alive(each) and "hostagent.workers.worker" in each.cmdline()]


@contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def commands_counted(agent):
    metrics = httpx.get(f"http://127.0.0.1:{agent.settings['monitor_port']}/metrics", trust_env=False).text
    counts = re.findall(r'^ramet_requests_total\{code="ok",operation="process.Process/Start".*} (\S+)', metrics, re.M)
    assert len(counts) == 1, "the workers' counts must be added up"
    return float(counts[0])


def test_commands_files_and_ports_need_none_of_the_agents_time(services):
    sandbox, data = Sandbox.create(), os.urandom(3 << 20)
    next(iter(sandbox.commands.run("exec python3 -u -m http.server 8000", background=True, timeout=0)))
    port = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    assert out(sandbox, "echo first") == "first"
    assert httpx.get(services.plane.url, headers=port, trust_env=False, timeout=60).is_success
    before = commands_counted(services.agent)
    # Only the agent accepts connections, so two are made to its worker beforehand.
    both = [sandbox.commands.run("read", background=True, stdin=True) for _ in range(2)]
    assert all(process.send_stdin("\n") or process.wait() for process in both)

    with stopped(services.agent.process):
        sandbox.files.write("data", data)
        assert out(sandbox, "wc -c < data") == str(len(data))
        assert sandbox.files.read("data", format="bytes") == data
        assert httpx.get(f"{services.plane.url}/data", headers=port, trust_env=False, timeout=60).content == data
        forged = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": "wrong"}
        assert services.plane.http("GET", "/files?path=data", headers=forged).status_code == 401

    assert commands_counted(services.agent) == before + 3
    logged = services.plane.http("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text
    assert logged.index("Started") < logged.index("Upload of /home/user/data") < logged.index("Download of")


def test_a_stream_goes_on_through_forks_and_a_new_vm_and_is_told_why_it_ends(services):
    parent = Sandbox.create()
    vm = services.agent.vms()[-1]
    flood = parent.commands.run(
        "i=0; until [ -e done ]; do seq $i $((i + 999)); i=$((i + 1000)); sleep 0.05; done", background=True, timeout=0
    )
    waiting = parent.commands.run("sleep 1000", background=True, timeout=0)
    for _ in range(20):
        (child,) = fork(parent)
        assert out(child, "hostname") == child.sandbox_id
        child.kill()
        if not is_alive(vm):
            break
    else:
        pytest.fail("the parent never moved onto a shorter chain")
    out(parent, "echo unsynced >kept")
    files = parent.create_snapshot(mode="filesystem")
    assert out(Sandbox.create(files.snapshot_id), "cat kept") == "unsynced"
    out(parent, "touch done")
    lines = flood.wait().stdout.split()
    assert lines == [str(number) for number in range(len(lines))]
    parent.kill()
    with pytest.raises(TimeoutException) as raised:
        waiting.wait()
    assert blame_of(raised.value)[1] == "sandbox_killed"


def test_a_long_upload_resumes_a_paused_sandbox_and_arrives_whole(services):
    sandbox, data = Sandbox.create(lifecycle=COMES_BACK), os.urandom(3 << 20)
    sandbox.pause()
    sandbox.files.write("data", data)
    assert sandbox.files.read("data", format="bytes") == data


@pytest.mark.slow
def test_a_sandbox_with_a_stream_open_at_its_worker_is_not_paused_for_memory(services):
    services.agent.stop()
    services.agent.start(**short_of_memory())
    heard = Sandbox.create(lifecycle=COMES_BACK)
    waiting = heard.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    idle = Sandbox.create(lifecycle=COMES_BACK)
    eventually(lambda: idle.get_info().state == SandboxState.PAUSED, "the pause", 120)
    waiting.send_stdin("unbroken\n")
    assert waiting.wait().stdout == "unbroken\n"


def test_the_death_of_a_worker_restarts_the_agent_and_loses_no_sandbox(services):
    agent, sandbox = services.agent, Sandbox.create()
    start_counter(sandbox)
    waiting = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    first, second = workers_of(agent)
    first.kill()
    assert agent.process.wait(60) == 1 and "a worker has ended" in agent.output()
    eventually(lambda: not is_alive(second), "the other worker to end")
    with pytest.raises(Exception, match=r"(?i)connection|body|stream"):
        waiting.wait()
    # With another number of workers than the control plane has learnt.
    agent.start(agent_workers=3)
    assert count(sandbox) == 1
    left = workers_of(agent)
    assert (agent.stop(), len(left), any(map(is_alive, left))) == (0, 3, False)
    agent.start(agent_workers=0)
    assert count(sandbox) == 2


def test_what_a_worker_serves_is_in_the_audit_trail_even_if_the_control_plane_is_killed(services):
    sandbox = Sandbox.create(envs={"TOKEN": "hushhush"})
    for number in range(3):
        out(sandbox, f"echo $TOKEN {number}")
    sandbox.files.write("file", "x")
    services.plane.stop(signal.SIGKILL)
    services.plane.start()
    events = [each for each in Ramet().events(sandbox=sandbox) if each.kind != "command_running"]
    assert [each.kind for each in events] == ["created", "command", "command", "command", "upload"]
    assert events[3].detail["stdout"] == "${TOKEN} 2\n"
