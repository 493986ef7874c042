import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox, SandboxNotFoundException, SandboxQuery, SandboxState, TimeoutException

from tests.e2e.helpers import count, listed, out, start_counter
from tests.server import eventually


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_create_takes_a_timeout_variables_and_metadata(ramet):
    sandbox = Sandbox.create("base", timeout=1000, envs={"GREETING": "grüß dich"}, metadata={"run": "7"})
    info = Sandbox.get_info(sandbox.sandbox_id)
    assert (info.name, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"run": "7"})
    assert (info.cpu_count, info.memory_mb, round((info.end_at - info.started_at).total_seconds())) == (1, 512, 1000)
    assert out(sandbox, "echo $GREETING $E2B_SANDBOX_ID $HOSTNAME") == f"grüß dich{f' {sandbox.sandbox_id}' * 2}"
    assert out(Sandbox.connect(sandbox.sandbox_id), "echo $GREETING") == "grüß dich"


def test_base_is_debian_with_the_usual_tools(sandbox):
    script = """. /etc/os-release; echo $ID; whoami; sudo whoami; python -c 'import ssl, sqlite3; print(6 * 7)'
    git init -q repo && echo git; curl -s file:///etc/debian_version | cut -d. -f1
    dpkg --audit; stat -c %U:%a / /tmp"""
    result = sandbox.commands.run(script)
    assert result.stdout.split() == ["debian", "user", "root", "42", "git", "12", "root:755", "root:1777"]
    assert result.stderr == ""


def test_a_template_runs_at_any_size(ramet):
    sandbox = Sandbox.create(cpu_count=2, memory_mb=1024)
    cpus, memory_kb = out(sandbox, "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo").split()
    assert (cpus, 900_000 < int(memory_kb) < 1_048_576) == ("2", True)
    (child,) = sandbox.fork()
    assert (out(child, "nproc"), child.get_info().memory_mb) == ("2", 1024)


def test_kill_ends_the_sandbox_and_its_open_streams(sandbox):
    waiting = sandbox.commands.run("sleep 1000", background=True)
    assert (sandbox.is_running(), sandbox.kill(), sandbox.is_running(), sandbox.kill()) == (True, True, False, False)
    for call in (waiting.wait, lambda: out(sandbox, "true"), lambda: sandbox.files.read("x")):
        with pytest.raises(TimeoutException, match=r"\[workload:sandbox_killed\]"):
            call()
    for call in (sandbox.get_info, sandbox.connect, sandbox.pause, sandbox.fork, sandbox.create_snapshot):
        with pytest.raises(SandboxNotFoundException):
            call()


def test_set_timeout_moves_the_end_both_ways_and_connect_only_extends_it(sandbox):
    sandbox.set_timeout(5000)
    sandbox.connect(timeout=10)
    assert 4000 < seconds_left(sandbox) <= 5000
    sandbox.connect(timeout=9000)
    assert 8000 < seconds_left(sandbox) <= 9000
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running(), "the sandbox to expire")
    assert listed() == []


def test_list_filters_and_pages(ramet):
    awkward = {"a b&c=d": 'ü/%25 "x"', "run": "1"}
    first, second, third = (Sandbox.create(metadata=metadata) for metadata in (awkward, {"run": "1"}, {"run": "2"}))
    ids = [sandbox.sandbox_id for sandbox in (first, second, third)]
    third.pause()
    assert listed() == ids[::-1]
    assert listed(query=SandboxQuery(metadata=awkward)) == ids[:1]
    assert listed(query=SandboxQuery(metadata={"run": "1"}), order="asc") == ids[:2]
    assert listed(query=SandboxQuery(state=[SandboxState.PAUSED])) == ids[2:]
    assert (
        listed(query=SandboxQuery(started_after=first.get_info().started_at + timedelta(microseconds=1))) == ids[:0:-1]
    )
    assert (len(listed(query=SandboxQuery(template="base"))), listed(query=SandboxQuery(template="other"))) == (3, [])
    pages = Sandbox.list(limit=2)
    assert [info.sandbox_id for info in pages.next_items()] == [ids[2], ids[1]]
    second.kill()
    assert ([info.sandbox_id for info in pages.next_items()], pages.has_next) == (ids[:1], False)


def test_a_pause_keeps_processes_and_outlasts_the_timeout(ramet):
    sandbox = Sandbox.create(envs={"KEPT": "yes"})
    pid = start_counter(sandbox)
    assert count(sandbox) == 1
    sandbox.set_timeout(3)
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    time.sleep(3.5)
    assert sandbox.get_info().state == SandboxState.PAUSED
    eventually(lambda: ramet.http("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["rametStorage"] == "durable")
    with pytest.raises(TimeoutException, match="paused"):
        out(sandbox, "true")
    sandbox.connect()
    assert (count(sandbox), out(sandbox, "echo $KEPT"), [p.pid for p in sandbox.commands.list()]) == (2, "yes", [pid])


def test_racing_pauses_and_resumes_each_happen_once(sandbox):
    start_counter(sandbox)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: sandbox.pause(), range(4))) == [False, False, False, True]
        list(pool.map(lambda _: sandbox.connect(), range(4)))
    assert count(sandbox) == 1


def test_a_reboot_on_resume_keeps_files_and_drops_processes(sandbox):
    start_counter(sandbox)
    sandbox.files.write("never-synced", "here")
    sandbox.pause()
    sandbox.connect(on_resume="reboot")
    assert (sandbox.files.read("never-synced"), sandbox.commands.list()) == ("here", [])
