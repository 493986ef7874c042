"""Builds and imports outlive whoever asked for them, and either service."""

import signal

import httpx
import pytest
from e2b import Sandbox, Template
from e2b.exceptions import ServiceBusyException

from tests import oci
from tests.e2e.catalogue import SMALL, everything, leftovers, outcome, query, spawn
from tests.e2e.conftest import point_sdk_at
from tests.installed import ON_HOST
from tests.registry import Registry
from tests.server import Services, eventually, eventually_none

pytestmark = pytest.mark.slow


@pytest.fixture
def services(request, tmp_path, monkeypatch):
    if ON_HOST:
        pytest.skip("it needs services with settings of their own, and an onboarded host has one of each")
    request.getfixturevalue("base_image")
    with Registry(tmp_path / "registry") as registry:
        services = Services(tmp_path, **registry.settings, **SMALL)
        services.plane.settings |= SMALL | {"first_use_wait_s": 0, "max_upload_mb": 1}
        services.registry = registry
        try:
            point_sdk_at(services.start(), monkeypatch)
            yield services
            eventually_none(lambda: leftovers(services.plane))
        finally:
            services.close()


def restart(server, how):
    server.stop(how)
    server.start()


def test_a_build_is_followed_through_a_restart_of_the_control_plane_and_run_again_after_the_agents(services):
    plane, image = services.plane, services.registry.push("team/app:v1", oci.busybox())

    def log(build):
        return [entry.message for entry in Template.get_build_status(build).log_entries]

    def begin(name):
        steps = f"echo {name}-$((1+1)); sleep 6; echo {name}-$((1+2)) | tee /tmp/made"
        build = Template.build_in_background(Template().from_image(image).run_cmd(steps), name)
        eventually(lambda: f"{name}-2" in str(log(build)), "the step to begin", 300)
        return build

    def counts(build):
        eventually(lambda: Template.get_build_status(build).status != "building", "the build to end", 300)
        assert Template.get_build_status(build).status == "ready", log(build)
        return [str(log(build)).count(text) for text in (f"{build.name}-2", f"{build.name}-3", "will be run again")]

    link = f"/templates/base/files/{'ab' * 32}"
    url, build = plane.http("GET", link).json()["url"], begin("followed")
    restart(plane, signal.SIGKILL)
    assert counts(build) == [1, 1, 0]
    over = httpx.put(url, content=iter([bytes(1 << 19)] * 3), trust_env=False, timeout=60)
    assert ("RAMET_MAX_UPLOAD_MB" in over.text, plane.http("GET", link).json()["present"]) == (True, False)
    assert httpx.put(url, content=oci.tar(oci.file("a")), trust_env=False).is_success
    assert plane.http("GET", link).json()["present"]

    build = begin("repeated")
    restart(services.agent, signal.SIGKILL)
    assert counts(build) == [2, 1, 1]
    assert Sandbox.create("repeated").files.read("/tmp/made") == "repeated-3\n"


def test_an_import_survives_ctrl_c_and_restarts_and_a_first_use_its_caller(services, tmp_path):
    plane, registry = services.plane, services.registry

    def push(number):
        return registry.push(f"team/app:{number}", oci.busybox().adding(oci.layer(oci.file("n", str(number)))))

    def states():
        return [state for (state,) in query(plane, "SELECT state FROM builds")]

    images = [push(number) for number in range(6)]
    (tmp_path / "list").write_text("\n".join(images))
    interrupted = spawn(plane, "import", tmp_path / "list", "--json")
    eventually(lambda: "building" in states(), "an import to begin")
    interrupted.send_signal(signal.SIGINT)
    status, _, said = outcome(interrupted)
    assert (status, "Run this again" in said) == (130, True), said

    resumed = spawn(plane, "import", tmp_path / "list", "--json")
    first = resumed.stdout.readline()
    restart(plane, signal.SIGKILL)
    restart(services.agent, signal.SIGTERM)
    status, results, said = outcome(resumed)
    assert (status, '"ready"' in first, "6 ready" in said, states()) == (0, True, True, ["ready"] * 6), (results, said)
    assert Sandbox.create(images[5]).files.read("/n") == "5"

    late = push(6)
    with pytest.raises(ServiceBusyException, match=r"still being built.*\[platform:template_building\]"):
        Sandbox.create(late, request_timeout=9)
    eventually(lambda: Template.exists(late), "the build to go on by itself", 300)

    (tmp_path / "list").write_text("\n".join(push(number) for number in range(7, 17)))
    cancelled = spawn(plane, "import", tmp_path / "list", "--json")
    eventually(lambda: "queued" in states(), "the list to be queued")
    assert plane.cli("templates", "cancel").returncode == 0
    status, results, _ = outcome(cancelled)
    ready = [result for result in results.values() if "build_cancelled" not in (result["error"] or "")]
    assert (status, len(results), len(everything(Template.list()))) == (1, 10, 7 + len(ready))
