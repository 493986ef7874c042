"""Real guests on a stand-in host, in a lab that has no route out. One Ramet for each uplink, since a start is slow."""

import pytest
from e2b import ALL_TRAFFIC, CommandExitException, Sandbox, SandboxException, SandboxNotFoundException

from hostagent.network.base import GATEWAY_ADDRESS, GUEST_ADDRESS
from tests import netlab
from tests.e2e.helpers import denied, fork, out
from tests.netlab import INTERNET_ADDRESS, INTERNET_NAME, PORT
from tests.server import eventually_none

OTHER_ADDRESS = netlab.SPARE_ADDRESSES[0]
MIRROR, PRIVATE = netlab.PRIVATE_ADDRESSES[:2]
# curl's statuses
NO_DNS, REFUSED, RESET = "error6", "error7", "error56"


def fetch(sandbox, *hosts, port=PORT):
    urls = " ".join(f"http://{host}:{port}" for host in hosts)
    return out(sandbox, f"for url in {urls}; do curl -s --max-time 20 $url || echo -n error$?; echo; done").split()


def egress_of(sandbox):
    return {name: value for name, value in sandbox.get_info().network.items() if name.endswith("_out")}


def expect_denials(sandbox, *destinations):
    eventually_none(lambda: set(destinations) - denied(sandbox))
    assert f"{GUEST_ADDRESS}:{PORT}" not in denied(sandbox)


def check_the_default(sandbox):
    # The network's contract test shows that the lab's host does reach each of these.
    near = (netlab.HOST_ADDRESS, GATEWAY_ADDRESS, PRIVATE, netlab.METADATA_ADDRESSES[0])
    assert fetch(sandbox, INTERNET_NAME, MIRROR, *near) == ["outside"] * 2 + [REFUSED] * len(near)
    expect_denials(sandbox, *(f"{address}:{PORT}" for address in near))
    assert (egress_of(sandbox), sandbox.get_info().allow_internet_access) == ({}, None)


def check_that_a_held_connection_fails_once_denied(sandbox):
    script = f"exec 3<>/dev/tcp/{INTERNET_ADDRESS}/{netlab.ECHO_PORT}; echo held >&3; cat <&3"
    holder = sandbox.commands.run(script, background=True)
    assert next(iter(holder))[0] == "held\n"
    sandbox.update_network({"deny_out": [INTERNET_ADDRESS]})
    with pytest.raises(CommandExitException, match="Connection reset"):
        holder.wait()


def check_a_policy_given_at_create():
    rules = {"allow_out": ["*.example"], "deny_out": [ALL_TRAFFIC]}
    sandbox = Sandbox.create(network=rules)
    assert egress_of(sandbox) == rules
    assert fetch(sandbox, INTERNET_NAME, "other.test", port=80) == ["outside", RESET]
    assert fetch(sandbox, INTERNET_NAME, MIRROR) == [REFUSED] * 2
    expect_denials(sandbox, "other.test:80", f"{INTERNET_ADDRESS}:{PORT}")

    with pytest.raises(SandboxException, match=r"400: .*invalid denied CIDR"):
        sandbox.update_network({"deny_out": [INTERNET_NAME]})
    assert egress_of(sandbox) == rules
    sandbox.update_network({})
    check_the_default(sandbox)


@pytest.mark.parametrize("uplink", ["slirp4netns", "veth"])
@netlab.in_lab()
async def test_a_guest_reaches_what_its_policy_allows_through_pauses_forks_and_snapshots(uplink, own_ramet):
    own_ramet(uplink=uplink, warm_pool=1, egress_allow=MIRROR)
    offline = Sandbox.create(allow_internet_access=False)
    assert fetch(offline, INTERNET_ADDRESS, INTERNET_NAME) == [REFUSED, NO_DNS]
    assert offline.get_info().allow_internet_access is False
    snapshot = offline.create_snapshot().snapshot_id
    offline.kill()

    parent = Sandbox.create(snapshot)
    check_the_default(parent)
    check_that_a_held_connection_fails_once_denied(parent)
    (child,) = fork(parent)
    parent.pause()
    with pytest.raises(SandboxNotFoundException):
        parent.update_network({})
    parent.connect()
    for sandbox in (parent, child):
        assert fetch(sandbox, INTERNET_ADDRESS, OTHER_ADDRESS) == [REFUSED, "outside"]
        assert egress_of(sandbox) == {"deny_out": [INTERNET_ADDRESS]}
    child.update_network({})
    assert (fetch(parent, INTERNET_ADDRESS), fetch(child, INTERNET_ADDRESS)) == ([REFUSED], ["outside"])

    server = parent.commands.run(f"python3 -u -m http.server {PORT}", background=True)
    next(iter(server))
    parent.files.write("index.html", "parent")
    assert (fetch(parent, GUEST_ADDRESS), fetch(child, GUEST_ADDRESS)) == (["parent"], [REFUSED])

    check_a_policy_given_at_create()
