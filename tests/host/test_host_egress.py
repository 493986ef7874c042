"""Guests' packets through an onboarded host's kernel and firewall, to a namespace that stands for the internet."""

import signal
import subprocess
import sys

import pytest
from e2b import Sandbox

from tests.e2e.helpers import denied
from tests.host.helpers import LIFETIME, PATIENT, sh
from tests.installed import ON_HOST, system
from tests.server import eventually

pytestmark = pytest.mark.skipif(not ON_HOST, reason="it changes the host's network: see `make test-host`")

HOST, PUBLIC, PRIVATE = "203.0.113.1", "203.0.113.2", "192.168.77.2"
SERVER = """
import socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.client_address[0].encode() + b"\\n")
        while data := self.request.recv(65536):
            self.wfile.write(data)
server = socketserver.ThreadingTCPServer(("", 7000), Echo)
print(flush=True)
server.serve_forever()
"""


@pytest.fixture
def outside():
    """It has no route but to the host, and ends with its server."""
    with subprocess.Popen(["unshare", "--net", sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            system("ip", "link", "add", "outside", "type", "veth", "peer", "host", "netns", str(server.pid))
            here = f"ip address add {HOST}/24 dev outside; ip link set outside up; ip route add {PRIVATE} dev outside"
            there = f"ip address add {PUBLIC}/24 dev host; ip address add {PRIVATE} dev host; ip link set host up"
            system("sh", "-ec", here)
            system("nsenter", f"--target={server.pid}", "--net", "sh", "-ec", there)
            yield
            system("ip", "link", "delete", "outside")
        finally:
            server.kill()


def greeting(sandbox, address, port=7000):
    return sh(sandbox, f"head -n1 < /dev/tcp/{address}/{port} || echo refused")


def hold(sandbox):
    """A connection that sends on each line of the command's input, and prints the echo."""
    script = f"exec 3<>/dev/tcp/{PUBLIC}/7000; read <&3; echo open; cat <&0 >&3 & cat <&3 || echo cut"
    held = sandbox.commands.run(script, background=True, stdin=True, timeout=0, **PATIENT)
    assert next(iter(held))[0] == "open\n"
    return held


def test_a_guest_reaches_the_outside_as_the_host_and_nothing_private(agent, outside):
    sandbox = Sandbox.create(**LIFETIME)
    for address, port in [(PRIVATE, 7000), (HOST, 22)]:
        system("bash", "-c", f": < /dev/tcp/{address}/{port}")  # The host itself gets through.
        assert greeting(sandbox, address, port) == "refused"
    assert greeting(sandbox, PUBLIC) == HOST
    eventually(lambda: denied(sandbox) == {f"{PRIVATE}:7000", f"{HOST}:22"}, "the refusals in the audit trail")
    echo = "head -c 2M /dev/urandom >sent; cat sent >&3 & head -c 2M <&3 | cmp - sent"
    assert sh(sandbox, f"exec 3<>/dev/tcp/{PUBLIC}/7000; read <&3; {echo}") == ""


def test_a_denial_cuts_a_held_connection_and_holds_after_a_resume_a_fork_and_a_restart(agent, outside):
    sandbox, free = Sandbox.create(**LIFETIME), Sandbox.create(**LIFETIME)
    held, lasting = hold(sandbox), hold(free)
    sandbox.update_network({"deny_out": [PUBLIC]}, **PATIENT)
    assert (held.wait().stdout.split()[-1], greeting(sandbox, PUBLIC)) == ("cut", "refused")
    sandbox.pause(**PATIENT)
    (child,) = sandbox.connect(**LIFETIME).fork(**LIFETIME)
    lasting.disconnect()
    agent.stop(signal.SIGKILL)
    agent.start()
    assert [greeting(each, PUBLIC) for each in (sandbox, child, free)] == ["refused", "refused", HOST]
    lasting = free.commands.connect(lasting.pid, timeout=0, **PATIENT)
    lasting.send_stdin("still open\n")
    assert next(iter(lasting))[0] == "still open\n"
    child.update_network({}, **PATIENT)
    assert [greeting(each, PUBLIC) for each in (sandbox, child)] == ["refused", HOST]
