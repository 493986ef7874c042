"""What a client sees of a cluster, through the official SDK and real VMs."""

import socket
import ssl
from contextlib import suppress

from e2b import Sandbox

from ramet.traffic_wire import PING_PATH, TO_WORKER
from tests.e2e.helpers import count, start_counter
from tests.host.helpers import checksums, scribble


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
