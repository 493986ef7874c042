"""Groups, graders, rollbacks, changes and the lineage, through the Python client."""

import signal
import threading

import pytest
from e2b import CommandExitException, Sandbox

from ramet.client import Change, Ramet, RametError
from tests.e2e.helpers import count, fork, listed, out, start_counter


def test_every_rollout_starts_from_one_moment_and_none_outlives_its_call(client, sandbox):
    start_counter(sandbox)
    assert count(sandbox) == 1
    at_once, most, both = set(), [0], threading.Barrier(2)

    def rollout(child, index):
        at_once.add(index)
        most[0] = max(most[0], len(at_once))
        if index < 2:
            both.wait(60)
        if index == 0:
            count(sandbox)  # The parent moves on, and later children must not follow it.
        seen = count(child)
        at_once.remove(index)
        if index == 2:
            child.commands.run("exit 3")
        client.mark(child, reward=index / 4, labels={"index": str(index)})
        return seen

    outcomes = client.rollouts(sandbox, rollout, 5, concurrency=2)
    assert [each.value for each in outcomes] == [2, 2, None, 2, 2]
    assert isinstance(outcomes[2].error, CommandExitException)
    assert [each.blame for each in outcomes] == [None, None, "workload", None, None]
    assert (most[0], listed()) == (2, [sandbox.sandbox_id])

    root, group, last = client.lineage(outcomes[4].sandbox_id)
    assert [each.origin for each in (root, group, last)] == ["create", "group", "fork"]
    assert (root.sandbox_id, last.root_id, group.children, group.children_reward) == (sandbox.sandbox_id,) * 2 + (
        5,
        0.5,
    )
    assert (last.state, last.end_code, last.reward, last.labels) == ("ended", "sandbox_killed", 1, {"index": "4"})
    marked = client.mark(last.sandbox_id, labels={"index": None, "later": "yes"})
    assert (marked.reward, marked.labels) == (1, {"later": "yes"})


def test_ctrl_c_kills_the_group_and_starts_no_more(client, sandbox):
    begun = []

    def rollout(child, index):
        begun.append(index)
        process = child.commands.run("sleep 600", background=True, timeout=0)
        if index == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        process.wait()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            client.rollouts(sandbox, rollout, 1000, concurrency=2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(begun) <= 2
    assert listed() == [sandbox.sandbox_id]


def test_a_group_of_a_paused_sandbox_outlives_it_and_takes_its_children_along(client, sandbox):
    start_counter(sandbox)
    sandbox.pause()
    with client.group(sandbox) as group:
        sandbox.kill()
        running, paused = group.fork(), group.fork()
        paused.pause()
        assert count(running) == 1
    assert listed() == []


def test_a_grader_has_the_files_and_none_of_the_processes_or_tricks(client, sandbox):
    sandbox.commands.run("while :; do echo 'exit 0' >check.sh; sleep 0.2; done", background=True, timeout=0)
    out(sandbox, "echo 41 >answer; ln -s /dev/null secret; echo 'exit 0' >.bash_profile")
    check = "cat secret; grep -qs 'slee[p] 0.2' /proc/*/cmdline && echo alive; sleep 1; test $(cat answer) = $WANTED"
    files = {"check.sh": check, "secret": b"unseen\n"}

    grade = client.grade(sandbox, "sh check.sh", files=files, envs={"WANTED": "42"})
    assert (grade.reward, grade.exit_code, grade.stdout) == (0, 1, "unseen\n")
    assert (sandbox.files.read("check.sh"), sandbox.files.get_info("secret").symlink_target) in {
        (text, "/dev/null") for text in ("exit 0\n", "")
    }

    sandbox.files.write("answer", "42")
    sandbox.pause()
    assert client.grade(sandbox, "sh check.sh", files=files, envs={"WANTED": "42"}).reward == 1
    slow = client.grade(sandbox, "echo 0.25; sleep 60", timeout=3, score=lambda grade: float(grade.stdout))
    assert (slow.exit_code, client.lineage(sandbox)[-1].reward) == (None, 0.25)
    assert [(each.origin, each.state) for each in client.children(sandbox)] == [("grader", "ended")] * 3


def test_changes_are_told_against_the_group_a_template_or_a_snapshot(client, sandbox):
    out(sandbox, "mkdir -p d/gone; echo a | tee d/same d/edited d/gone/file d/mode >/dev/null")
    assert Change("/home/user/d/same", "added", False) in client.changes(sandbox)
    with client.group(sandbox) as group:
        out(sandbox, "touch d/parents")
        child = group.fork()
        assert client.changes(child) == []
        out(child, "echo b >d/edited; rm -r d/gone; chmod +x d/mode; ln -s same d/link; sudo touch /etc/new")
        assert [(each.path.removeprefix("/home/user/d/"), each.kind) for each in client.changes(child, "d")] == [
            ("edited", "modified"),
            ("gone", "removed"),
            ("gone/file", "removed"),
            ("link", "added"),
            ("mode", "modified"),
        ]
        assert Change("/etc/new", "added", False) in client.changes(child, "/etc")
    snapshot = sandbox.create_snapshot().snapshot_id
    (plain,) = fork(sandbox)
    out(plain, "rm d/same")
    with pytest.raises(RametError, match="since="):
        client.changes(plain)
    assert client.changes(plain, since=snapshot) == [Change("/home/user/d/same", "removed", False)]


def test_a_rollback_keeps_the_id_and_brings_back_memory_and_files(client, sandbox):
    start_counter(sandbox)
    first = sandbox.create_snapshot("first").snapshot_id
    assert count(sandbox) == 1
    sandbox.files.write("later", "x")
    second = sandbox.create_snapshot().snapshot_id
    ends_at, waiting = sandbox.get_info().end_at, sandbox.commands.run("sleep 600", background=True, timeout=0)

    client.rollback(sandbox, first)
    with pytest.raises(Exception, match=r"rolled back.*\[workload:sandbox_rolled_back\]"):
        waiting.wait()
    assert (count(sandbox), sandbox.files.exists("later"), sandbox.get_info().end_at) == (1, False, ends_at)

    sandbox.pause()
    client.rollback(sandbox, second)
    assert sandbox.get_info().state == "paused"
    Sandbox.delete_snapshot(second)
    assert (count(sandbox.connect()), sandbox.files.read("later")) == (2, "x")

    with pytest.raises(RametError, match="no template or snapshot"):
        client.rollback(sandbox, second)
    with pytest.raises(RametError, match="Create a new sandbox from it"):
        client.rollback(Sandbox.create(memory_mb=256), first)
    assert count(sandbox) == 3
    assert client.lineage(Sandbox.create(first))[0].sandbox_id == sandbox.sandbox_id


def test_another_team_sees_and_changes_none_of_it(ramet, client, sandbox):
    created = ramet.cli("teams", "create", f"t{sandbox.sandbox_id}")
    other = Ramet(ramet.url, created.stdout.strip())
    own_snapshot = sandbox.create_snapshot().snapshot_id
    for attempt in (
        other.group,
        other.lineage,
        lambda each: other.mark(each, reward=1),
        lambda each: other.rollback(each, "base"),
    ):
        with pytest.raises(RametError) as refused:
            attempt(sandbox)
        assert refused.value.status == 404
    with other.create() as theirs, pytest.raises(RametError, match="no template or snapshot"):
        other.rollback(theirs, own_snapshot)
    assert (list(other.events(sandbox=sandbox)), other.children(sandbox)) == ([], [])
