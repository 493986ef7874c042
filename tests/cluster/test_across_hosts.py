"""What a client sees of a cluster, through the official SDK and real VMs."""

import socket
import ssl
from contextlib import suppress

from e2b import Sandbox

from ramet.client import Ramet
from ramet.traffic_wire import PING_PATH, TO_WORKER
from tests.e2e.helpers import count, start_counter
from tests.host.helpers import checksums, scribble
from tests.server import eventually


def test_a_paused_sandbox_resumes_on_another_host_through_another_control_plane(cluster):
    sandbox = Sandbox.create()
    start_counter(sandbox)
    scribble(sandbox, "kept", "256K")
    expected, first = checksums(sandbox), cluster.host_of(sandbox)
    sandbox.pause()
    cluster.admin("POST", f"/admin/v1/hosts/{first.name}/cordon", json={}).raise_for_status()
    resumed = Sandbox.connect(sandbox.sandbox_id, **cluster.through(cluster.planes[1]))
    assert cluster.host_of(resumed) is not first
    assert (checksums(resumed), count(resumed)) == (expected, 1)
    assert count(sandbox) == 2  # The first control plane knew it on the other host.

    cluster.postgres.stop()
    assert (count(sandbox), count(resumed)) == (3, 4)


def test_a_worker_answers_nobody_without_a_control_planes_certificate(cluster):
    agent = cluster.hosts[1].agent
    assert agent.settings["agent_workers"] == 1
    anonymous = ssl.create_default_context()
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    request = f"GET {PING_PATH} HTTP/1.1\r\nhost: agent\r\n\r\n".encode()

    def to_the_worker():
        connection = socket.create_connection(("127.0.0.1", agent.settings["agent_port"]), timeout=60)
        connection.sendall(TO_WORKER + b"\0")
        return connection

    with to_the_worker() as plain, suppress(ConnectionError):
        plain.sendall(request)
        assert not plain.recv(64).startswith(b"HTTP")
    with anonymous.wrap_socket(to_the_worker()) as secured, suppress(ssl.SSLError, ConnectionError):
        secured.sendall(request)
        assert secured.recv(64) == b""


def test_rollouts_rollbacks_and_their_trail_span_hosts_and_control_planes(cluster):
    first, second = (Ramet(plane.url, cluster.variables["E2B_API_KEY"]) for plane in cluster.planes)
    run = first.run("spanning", max_sandboxes=4)
    parent = run.create()
    start_counter(parent)
    snapshot, home = parent.create_snapshot().snapshot_id, cluster.host_of(parent)
    with first.group(parent) as group:
        assert count(parent) == 1
        cluster.admin("POST", f"/admin/v1/hosts/{home.name}/cordon", json={}).raise_for_status()
        child = group.fork()
        assert (cluster.host_of(child) is not home, count(child)) == (True, 1)
        assert first.grade(parent, "test -p ask").reward == 1
        assert run.checkpoint("both").count == 2
    first.rollback(parent, snapshot)
    assert (cluster.host_of(parent) is not home, count(parent)) == (True, 1)

    def commands():
        return [
            each.host_id for each in second.events(root=parent, kinds=["command"]) if each.detail.get("stdout") == "1\n"
        ]

    eventually(lambda: len(commands()) >= 3, "both hosts' journals")
    assert sorted(host == home.name for host in commands()) == [False, False, True]
    assert [count(first.connect(each.restored_as)) for each in run.restore("both").members] == [2, 2]
    usage = run.kill().usage
    assert (usage.sandboxes, usage.running, usage.paused) == (4, 0, 0)
