"""Faults that other sandbox services have shipped on their hosts. The network's is in tests/e2e/test_egress.py."""

import os
import random
import resource
import signal
import time
from contextlib import suppress

import httpx
import pytest
from e2b import Sandbox, SandboxException, SandboxState

from tests.e2e.conftest import remove_everything
from tests.e2e.helpers import count, listed, start_counter
from tests.host.helpers import LIFETIME, PATIENT, checksums, holdings, record_of, scribble, vm_of
from tests.installed import ON_HOST
from tests.server import eventually

SETTLE_S = 20 if ON_HOST else 2


def settled_holdings(agent):
    """Once pools are full and uploads are done. No sandbox may be running."""
    # After a slow start, such as another test's boot, the pool puts off its refill for longer than SETTLE_S.
    eventually(agent.vms, "the warm pool to refill", 30 * SETTLE_S)
    time.sleep(SETTLE_S)
    before = None
    while before != (before := holdings(agent)):
        time.sleep(SETTLE_S)
    return before


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("rounds", [24, pytest.param(200, marks=pytest.mark.slow)])
def test_abandoned_creates_forks_and_pauses_leave_nothing(agent, rounds):
    chance = random.Random(rounds)
    Sandbox.create(**LIFETIME).kill(**PATIENT)
    at_first = settled_holdings(agent)
    parent = Sandbox.create(**LIFETIME)
    start_counter(parent)
    scribble(parent, "kept", "256K")
    expected = checksums(parent)
    began = time.monotonic()
    parent.fork(**LIFETIME)[0].kill(**PATIENT)
    span_s = time.monotonic() - began  # So that "midway" suits this machine.
    headers = {"X-API-KEY": os.environ["E2B_API_KEY"]}
    requests = [
        ("/v2/sandboxes", {"timeout": 3600}),
        (f"/sandboxes/{parent.sandbox_id}/fork", {"timeout": 3600, "count": 2}),
        (f"/sandboxes/{parent.sandbox_id}/pause", {}),
    ]
    restarts = set(chance.sample(range(rounds), max(3, rounds // 25)))
    for number in range(rounds):
        path, body = requests[number % len(requests)]
        with suppress(httpx.TimeoutException):
            patience = httpx.Timeout(60, read=chance.uniform(0.01, 0.6) * span_s)
            url = os.environ["E2B_API_URL"] + path
            status = httpx.post(url, json=body, headers=headers, timeout=patience, trust_env=False).status_code
            assert status in (201, 204, 429), (path, status)
        if number in restarts:
            agent.stop(signal.SIGKILL)
            agent.start()
        if path.endswith("pause"):
            parent.connect(**LIFETIME)
            for other in set(listed()) - {parent.sandbox_id}:
                Sandbox.kill(other, **PATIENT)

    def every_vm_is_listed():
        running = [info for info in Sandbox.list().next_items() if info.state == SandboxState.RUNNING]
        return len(agent.vms()) == at_first["VM processes"] + len(running)

    time.sleep(SETTLE_S)
    parent.connect(**LIFETIME)
    eventually(every_vm_is_listed, "every VM to be listed or pooled", 30 * SETTLE_S)
    assert (checksums(parent), count(parent)) == (expected, 1)
    remove_everything()
    with suppress(AssertionError):  # The control plane sweeps up snapshots every 30 s.
        eventually(lambda: time.sleep(1) or holdings(agent) == at_first, timeout_s=30 * SETTLE_S)
    assert holdings(agent) == at_first
    print(f"After {rounds} rounds and {len(restarts)} kills, as at first: {at_first}")


def test_a_capture_that_fails_after_the_vm_was_paused_leaves_it_running_and_the_next_whole(agent):
    sandbox = Sandbox.create(**LIFETIME)
    start_counter(sandbox)
    scribble(sandbox, "before")
    process, depth = agent.process.pid, len(record_of(agent, sandbox)["disk_layers"])
    # Room for the device state and an empty disk layer, but not for the memory layer, which is written last.
    limits = resource.prlimit(process, resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    try:
        for _ in range(2):
            with pytest.raises(SandboxException, match="File too large"):
                sandbox.pause(**PATIENT)
    finally:
        resource.prlimit(process, resource.RLIMIT_FSIZE, limits)
    assert (len(record_of(agent, sandbox)["disk_layers"]) > depth, count(sandbox)) == (True, 1)
    scribble(sandbox, "after", "256K")
    expected = checksums(sandbox)
    sandbox.pause(**PATIENT)
    assert (checksums(sandbox.connect(**LIFETIME)), count(sandbox)) == (expected, 2)


@pytest.mark.timeout(1800)
def test_a_capture_that_firecracker_refuses_halfway_is_followed_by_a_whole_one(firecracker):
    sandbox = Sandbox.create(**LIFETIME)
    scribble(sandbox, "before")
    expected = checksums(sandbox)
    obstacle = firecracker.jail_of(vm_of(firecracker, sandbox)) / "root/saved-memory"
    obstacle.mkdir()
    with pytest.raises(SandboxException, match="Firecracker refused PUT /snapshot/create"):
        sandbox.fork(**LIFETIME)
    assert checksums(sandbox) == expected
    obstacle.rmdir()
    (child,) = sandbox.fork(**LIFETIME)
    assert checksums(child) == expected
