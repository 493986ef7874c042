"""A host agent and a control plane as separate services: the installed ones on an onboarded host, or else our own."""

import shutil

import pytest

from tests.e2e.conftest import point_sdk_at, remove_everything
from tests.installed import ON_HOST, InstalledRamet
from tests.server import Services


@pytest.fixture(scope="session")
def running_host(request, tmp_path_factory):
    """The agent, and whoever knows the API's address."""
    if ON_HOST:
        yield (installed := InstalledRamet().start()), installed
        installed.close()
        return
    request.getfixturevalue("base_image")
    directory = tmp_path_factory.mktemp("services")
    services = Services(directory, warm_pool=1, max_chain_depth=4)
    try:
        yield services.start().agent, services
    finally:
        services.close()
        shutil.rmtree(directory)


@pytest.fixture
def agent(running_host, monkeypatch):
    agent, api = running_host
    point_sdk_at(api, monkeypatch)
    yield agent
    if ON_HOST or agent.process.poll() is not None:
        agent.start()
    remove_everything()


@pytest.fixture
def firecracker(request):
    """The agent of a host that has the production parts."""
    if not ON_HOST or request.getfixturevalue("agent").configured.engine != "firecracker":
        pytest.skip("it needs a host that is onboarded with Firecracker and overlaybd: see `make test-host`")
    return request.getfixturevalue("agent")
