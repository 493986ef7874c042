"""Runs: quotas, usage, leases and checkpoints."""

import signal
import subprocess
import sys
import time

import pytest
from e2b import Sandbox, SandboxException
from e2b.exceptions import RateLimitException

from ramet.client import Ramet, RametError
from ramet.ids import new_id
from tests.e2e.helpers import count, fork, listed, start_counter
from tests.server import eventually

TRAINER = """
import sys, time
from ramet.client import Ramet

run = Ramet().run(sys.argv[1], lease_s=3, on_expiry=sys.argv[2])
sandbox = run.create(timeout=600)
sandbox.files.write("state", "kept")
run.checkpoint("step-1")
print(sandbox.sandbox_id, flush=True)
time.sleep(600)
"""


def view(ramet, name):
    return ramet.http("GET", f"/ramet/v1/runs/{name}").json()


def test_any_harness_joins_by_metadata_and_is_held_to_the_quota(ramet, client):
    name = new_id("Run_")
    first, outsider = Sandbox.create(metadata={"ramet.run": name}), Sandbox.create()
    run = client.run(name, max_sandboxes=2, lease_s=None)
    (second,) = fork(first)
    for start in (run.create, lambda: first.fork(count=1)):
        with pytest.raises(RateLimitException, match="run's quota is 2 running sandboxes"):
            start()
    [refused] = client.rollouts(first, lambda *_: None, 1)
    assert (refused.sandbox_id, refused.error.code) == (None, "quota_exceeded")
    second.pause()
    client.mark(run.create(), reward=0.5)
    with pytest.raises(RateLimitException, match="run's quota"):
        second.connect()
    usage = run.view().usage
    assert (usage.sandboxes, usage.running, usage.paused, usage.mean_reward) == (3, 2, 1, 0.5)

    killed = run.kill()
    assert (killed.state, killed.closing, listed()) == ("killed", None, [outsider.sandbox_id])
    assert killed.usage.seconds > usage.seconds > 0
    assert killed.usage.memory_mb_seconds == pytest.approx(512 * killed.usage.seconds)
    assert run.view().usage == killed.usage
    with pytest.raises(SandboxException, match=f"ramet runs open {name}"):
        run.create()
    with pytest.raises(SandboxException, match=r"ramet\.run must be"):
        Sandbox.create(metadata={"ramet.run": "two words"})


def test_a_dead_trainers_sandboxes_are_paused_or_killed_and_its_checkpoints_stay(ramet, client):
    names = {action: new_id(action) for action in ("pause", "kill")}
    commands = ([sys.executable, "-c", TRAINER, name, action] for action, name in names.items())
    trainers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        paused, killed = (trainer.stdout.readline().strip() for trainer in trainers)
        first_end = view(ramet, names["kill"])["lease_ends_at"]
        eventually(lambda: view(ramet, names["kill"])["lease_ends_at"] != first_end, "a renewal")
        assert set(listed()) == {paused, killed}
    finally:
        for trainer in trainers:
            trainer.kill()
            trainer.communicate()
    for name in names.values():
        eventually(lambda name=name: [view(ramet, name)[key] for key in ("state", "closing")] == ["expired", None])
    assert (listed(), Sandbox.get_info(paused).state) == ([paused], "paused")

    with client.run(names["kill"], on_expiry="kill") as run:
        [member] = run.restore("step-1").members
        assert member.sandbox_id == killed != member.restored_as
        assert client.connect(member.restored_as).files.read("state") == "kept"
    assert listed() == [paused]


def test_a_checkpoint_takes_every_rollout_back_whatever_became_of_it(ramet, client):
    with client.run(new_id(), on_expiry="kill") as run:
        running = run.create(metadata={"task": "7"}, allow_internet_access=False)
        start_counter(running)
        paused, gone = fork(running, 2)
        client.mark(gone, labels={"step": "3"})
        assert [count(each) for each in (paused, gone, gone)] == [1, 1, 2]
        paused.pause()
        taken = run.checkpoint("one")
        assert (taken.count, [each.error for each in taken.members]) == (3, [None] * 3)
        with pytest.raises(RametError, match="already"):
            run.checkpoint("one")

        count(running), count(paused.connect()), client.mark(running, reward=1), gone.kill()
        now = {each.sandbox_id: each.restored_as for each in run.restore("one").members}
        assert [now[each.sandbox_id] == each.sandbox_id for each in (running, paused, gone)] == [True, True, False]
        assert (run.view().usage.running, run.view().usage.rewards) == (0, 0)
        assert [count(client.connect(now[each.sandbox_id])) for each in (running, paused, gone)] == [1, 2, 3]
        *_, former, anew = client.lineage(now[gone.sandbox_id])
        assert (former.sandbox_id, anew.origin, anew.labels) == (gone.sandbox_id, "restore", {"step": "3"})
        info = Sandbox.get_info(anew.sandbox_id)
        assert (info.metadata["task"], info.allow_internet_access) == ("7", False)
        assert {each.sandbox_id: each.restored_as for each in run.restore("one").members} == now

        assert "still has 3 sandboxes" in ramet.http("DELETE", f"/ramet/v1/runs/{run.name}").text
    assert ramet.http("DELETE", f"/ramet/v1/runs/{run.name}").status_code == 204
    assert Sandbox.list_snapshots().next_items() == []


def test_an_outage_of_ramet_itself_runs_no_lease_out(own_ramet):
    ramet = own_ramet(uplink="none")
    Ramet().create(metadata={"ramet.run": "long"}).pause()
    ramet.http("PUT", "/ramet/v1/runs/long", json={"lease_s": 6, "on_expiry": "kill"})
    ramet.stop(signal.SIGKILL)
    time.sleep(6)
    started_at = time.time()
    ramet.start()
    eventually(lambda: not listed(), "the lease to run out")
    [closed] = Ramet().events(run="long", kinds=["run_closed"])
    assert closed.at.timestamp() > started_at + 6
    assert (closed.key_id, closed.detail) == (None, {"state": "expired", "action": "kill"})
