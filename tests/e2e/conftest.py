import shutil
from contextlib import closing

import pytest
from e2b import Sandbox

from ramet.client import Ramet
from tests.installed import ON_HOST, InstalledRamet
from tests.server import Server


def point_sdk_at(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)


def remove_everything():
    sandboxes, snapshots = Sandbox.list(), Sandbox.list_snapshots()
    while sandboxes.has_next:
        for info in sandboxes.next_items():
            Sandbox.kill(info.sandbox_id)
    while snapshots.has_next:
        for info in snapshots.next_items():
            Sandbox.delete_snapshot(info.snapshot_id)


@pytest.fixture(scope="session")
def shared_server(request, tmp_path_factory):
    if ON_HOST:
        yield (installed := InstalledRamet().start())
        installed.close()
        return
    request.getfixturevalue("base_image")
    server = Server(tmp_path_factory.mktemp("ramet"))
    try:
        yield server.start()
    finally:
        server.close()
        shutil.rmtree(server.home)


@pytest.fixture
def ramet(shared_server, monkeypatch):
    """A Ramet with default settings, no sandboxes and no snapshots."""
    point_sdk_at(shared_server, monkeypatch)
    yield shared_server
    remove_everything()


@pytest.fixture
def client(ramet):
    with closing(Ramet()) as made:
        yield made


@pytest.fixture
def sandbox(ramet):
    return Sandbox.create()


@pytest.fixture
def own_ramet(request, tmp_path, monkeypatch):
    """Starts a Ramet that the test may stop, starve or damage. With no warm pool, every VM is a sandbox's."""
    if ON_HOST:
        pytest.skip("it needs a Ramet with settings of its own, and an onboarded host has one Ramet")
    request.getfixturevalue("base_image")
    servers = []

    def start(**settings):
        servers.append(Server(tmp_path, **{"warm_pool": 0} | settings))
        point_sdk_at(servers[-1].start(), monkeypatch)
        return servers[-1]

    yield start
    for server in servers:
        server.close()
        shutil.rmtree(server.home)
