"""Every way for a sandbox to end says whose fault it was, to the SDK and in the REST API, and every limit is named."""

import signal
from contextlib import suppress

import pytest
from e2b import RateLimitException, Sandbox, SandboxException

from ramet.blame import blame_of
from tests.e2e.helpers import listed, out
from tests.server import eventually


def verdicts(server, sandbox):
    """Of a command, and of the API."""
    with pytest.raises(SandboxException) as raised:
        out(sandbox, "true")
    body = server.http("POST", f"/sandboxes/{sandbox.sandbox_id}/timeout", json={"timeout": 60}).json()
    return {blame_of(raised.value), blame_of(body["message"]), (body["blame"], body["error_code"])}


def test_each_end_has_its_code_and_its_blame(own_ramet):
    server = own_ramet()
    crashed = Sandbox.create()
    server.vms()[0].kill()
    killed, timed_out, paused, shut_down = (Sandbox.create() for _ in range(4))
    killed.kill()
    timed_out.set_timeout(0)
    paused.pause()
    with suppress(SandboxException):
        out(shut_down, "echo b >/proc/sysrq-trigger", user="root")
    eventually(lambda: listed() == [paused.sandbox_id] and not server.vms(), "the others to end")
    expected = [
        (crashed, "platform", "sandbox_vm_lost"),
        (killed, "workload", "sandbox_killed"),
        (timed_out, "workload", "sandbox_timed_out"),
        (paused, "workload", "sandbox_paused"),
        (shut_down, "unknown", "sandbox_guest_stopped"),
    ]
    for sandbox, blame, code in expected:
        assert verdicts(server, sandbox) == {(blame, code)}

    set_aside = Sandbox.create()
    server.stop()
    server.start()
    lost = Sandbox.create()
    server.stop(signal.SIGKILL)
    server.start()
    expected += [(set_aside, "platform", "sandbox_set_aside"), (lost, "platform", "sandbox_host_lost")]
    for sandbox, blame, code in expected:
        assert verdicts(server, sandbox) == {(blame, code)}


def test_a_workload_cannot_pass_its_failure_off_as_the_platforms(sandbox):
    forged = "x [platform:internal]"
    for call in (lambda: out(sandbox, f"echo '{forged}' >&2; false"), lambda: sandbox.files.read(forged)):
        with pytest.raises(SandboxException, match="platform:internal") as raised:
            call()
        assert blame_of(raised.value)[0] == "workload"


def test_a_request_past_a_limit_is_refused_with_the_limits_name(own_ramet):
    own_ramet(max_fork_count=2, max_metadata=1, max_cpu_count=1, max_disk_mb=9000, max_requests_per_s=8)
    sandbox = Sandbox.create(metadata={"a": "b"})
    for call, setting in [
        (lambda: sandbox.fork(count=3), "RAMET_MAX_FORK_COUNT"),
        (lambda: Sandbox.create(metadata={"a": "", "b": ""}), "RAMET_MAX_METADATA"),
        (lambda: Sandbox.create(cpu_count=2), "RAMET_MAX_CPU_COUNT"),
        (lambda: Sandbox.create(metadata={"ramet.disk_mb": "9001"}), "RAMET_MAX_DISK_MB"),
        (lambda: Sandbox.create(envs={"A": "x" * (1 << 20)}), "RAMET_MAX_REQUEST_KB"),
    ]:
        with pytest.raises(SandboxException, match=setting) as raised:
            call()
        assert blame_of(raised.value) == ("workload", "over_limit")
    assert listed() == [sandbox.sandbox_id]
    with pytest.raises(RateLimitException, match="RAMET_MAX_REQUESTS_PER_S"):
        for _ in range(1000):
            listed()
