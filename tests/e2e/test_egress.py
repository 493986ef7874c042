"""Real guests on a stand-in host, in a lab that has no route out."""

from e2b import Sandbox

from tests import netlab
from tests.e2e.helpers import fork, out


def fetch(sandbox, *addresses):
    urls = " ".join(f"http://{address}:{netlab.PORT}" for address in addresses)
    return out(sandbox, f"for url in {urls}; do curl -s --max-time 20 $url || echo -n error$?; echo; done").split()


@netlab.in_lab()
async def test_a_guest_reaches_the_internet_and_nothing_near_it(own_ramet):
    own_ramet(uplink="slirp4netns", warm_pool=1)
    parent = Sandbox.create()
    (child,) = fork(parent)
    child.pause()
    child.connect()
    # The network's contract test shows that the lab's host does reach each of these. curl's 7 is a refusal.
    near = (netlab.HOST_ADDRESS, "169.254.0.22", "10.0.2.2", netlab.PRIVATE_ADDRESSES[0], netlab.METADATA_ADDRESSES[0])
    for sandbox in (parent, child):
        assert fetch(sandbox, netlab.INTERNET_ADDRESS, netlab.INTERNET_NAME) == ["outside"] * 2
        assert fetch(sandbox, *near) == ["error7"] * len(near)

    server = parent.commands.run(f"python3 -u -m http.server {netlab.PORT}", background=True)
    next(iter(server))
    parent.files.write("index.html", "parent")
    assert (fetch(parent, "169.254.0.21"), fetch(child, "169.254.0.21")) == (["parent"], ["error7"])
