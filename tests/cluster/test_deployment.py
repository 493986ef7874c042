"""The Compose stack and the Kubernetes manifests: as their tools render them, and run as processes."""

import re
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path

import httpx
import psutil
import pytest
from e2b import Sandbox
from e2b.exceptions import ServiceBusyException
from prometheus_client.parser import text_string_to_metric_families

from ramet.config import PREFIX, Settings
from ramet.service import LAST_WORK_S
from tests import deployments
from tests.e2e.helpers import count, fork, out, start_counter
from tests.host.helpers import LIFETIME
from tests.postgres import Postgres
from tests.processes import Processes
from tests.s3 import find_weed, running_s3
from tests.server import eventually, is_alive


@pytest.fixture
def directory():
    """Not under pytest's, whose long name would not fit in that of a socket."""
    with tempfile.TemporaryDirectory(prefix="ramet-") as name:
        yield Path(name)


@pytest.fixture
def secrets(directory):
    return deployments.make_secrets(directory)


def kubernetes(directory, secrets, database_url="postgresql://database/ramet", s3_keys=None):
    made = {"ramet": secrets | {"CLUSTER_DATABASE_URL": database_url}, "ramet-s3": s3_keys or {}}
    return deployments.Kubernetes(directory, made)


def check_settings(container):
    given = {
        name.removeprefix(PREFIX).lower(): v for name, v in container.environment.items() if name.startswith(PREFIX)
    }
    assert set(given) <= set(Settings.model_fields)
    settings = Settings(**given)
    assert {str(value) for name, value in given.items() if name.endswith("_file")} == set(container.secrets)
    assert container.grace_s > settings.drain_on_stop_s + LAST_WORK_S
    if container.command == ["ramet-host"]:
        assert settings.drain_on_stop_s and str(settings.home) in container.volumes


def test_the_stack_has_settings_that_ramet_takes_and_time_to_drain(directory, secrets):
    stack = deployments.compose(directory, secrets)
    for name in ("controlplane-1", "controlplane-2", "host-1", "host-2"):
        check_settings(stack[name])


def test_the_manifests_have_settings_that_ramet_takes_and_time_to_drain(directory, secrets):
    manifests = kubernetes(directory, secrets)
    for kind in ("Deployment", "DaemonSet"):
        check_settings(manifests.pod(kind, "pod"))


def test_secrets_are_private_and_never_replaced(directory, secrets):
    path, text = directory / ".env", (directory / ".env").read_text()
    again = subprocess.run([deployments.CHECKOUT / "infra/make-secrets", path], capture_output=True)
    assert (again.returncode != 0, path.read_text(), path.stat().st_mode & 0o777) == (True, text, 0o600)
    assert all(len(value) >= 40 for value in secrets.values()) and len(set(secrets.values())) == len(secrets)


def point_sdk_at(processes, name, secrets, monkeypatch):
    url = f"http://{processes.addresses[name]}:4747"
    for variable in ("E2B_API_URL", "E2B_SANDBOX_URL"):
        monkeypatch.setenv(variable, url)
    monkeypatch.setenv("E2B_API_KEY", secrets["CLUSTER_API_KEY"])


def scrape(processes, name, port=4750):
    return httpx.get(f"http://{processes.addresses[name]}:{port}/metrics", trust_env=False, timeout=60).text


def figure(processes, name, metric, port=4750, **labels):
    families = text_string_to_metric_families(scrape(processes, name, port))
    samples = (sample for family in families for sample in family.samples if sample.name == metric)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_for_hosts(processes, plane, number):
    eventually(lambda: figure(processes, plane, "ramet_hosts", state="ready") == number, f"{number} ready hosts")


def first_sandbox(**options):
    """A new cluster refuses creates until a host has stored the base template."""

    def create():
        with suppress(ServiceBusyException):
            return Sandbox.create(**LIFETIME, **options)
        return time.sleep(1)

    return eventually(create, "the base template", 300)


def busiest(processes, hosts):
    return max(hosts, key=lambda host: figure(processes, host.name, "ramet_host_sandboxes"))


def service_in(processes, host, command):
    children = psutil.Process(processes.running[host.name].pid).children()
    return next((child for child in children if is_alive(child) and child.cmdline()[-1:] == [command]), None)


def remove_sockets_of(process):
    """SeaweedFS puts them in /tmp, which in a container would be its own."""
    for connection in psutil.Process(process.pid).net_connections("unix"):
        if connection.laddr.startswith("/tmp/seaweedfs-"):
            Path(connection.laddr).unlink(missing_ok=True)


@pytest.fixture
def stack(base_image, directory, secrets):
    """The containers but PostgreSQL's, in the order in which they start, and the Processes that run them."""
    containers, weed = deployments.compose(directory, secrets), Path(find_weed())
    with ExitStack() as undo:
        # In place of its image's entry point, which makes the user, and a database of the same name.
        database, postgres = containers.pop("postgres"), Postgres()
        postgres.password = database.environment["POSTGRES_PASSWORD"]
        undo.enter_context(postgres).sql(f"CREATE DATABASE {database.environment['POSTGRES_USER']}")
        subprocess.run(database.ready, env={"PATH": str(postgres.programs), "PGPORT": str(postgres.port)}, check=True)
        processes = Processes(directory, [weed.parent])
        undo.callback(processes.close)
        for name in containers:
            processes.give_address(name)
        processes.addresses["postgres"] = f"127.0.0.1:{postgres.port}"
        order = TopologicalSorter({name: set(each.after) - {"postgres"} for name, each in containers.items()})
        order.prepare()
        while ready := [containers[name] for name in order.get_ready()]:
            for step in (processes.start, processes.wait_for):
                for container in ready:
                    step(container)
            order.done(*(container.name for container in ready))
        undo.callback(remove_sockets_of, processes.running["s3"])
        yield containers, processes


@pytest.mark.slow
def test_the_compose_stack_serves_sandboxes_and_keeps_them_through_a_crash_and_a_stop(stack, secrets, monkeypatch):
    containers, processes = stack
    planes, hosts = ([containers[f"{kind}-{number}"] for number in (1, 2)] for kind in ("controlplane", "host"))
    point_sdk_at(processes, "controlplane-1", secrets, monkeypatch)
    wait_for_hosts(processes, "controlplane-1", 2)
    parent = first_sandbox(api_headers={"X-Request-Id": "the-create"})
    start_counter(parent)
    (child,) = fork(parent)
    point_sdk_at(processes, "controlplane-2", secrets, monkeypatch)
    assert count(Sandbox.connect(child.sandbox_id)) == 1
    child.kill()

    host = busiest(processes, hosts)
    for name in ("controlplane-1", host.name):
        assert "request" in [
            line["event"] for line in processes.records(name) if line.get("request_id") == "the-create"
        ]
    assert figure(processes, "controlplane-1", "ramet_requests_total", operation="process.Process/Start", code="ok")
    assert figure(processes, "controlplane-1", "ramet_placements_total", code="ok") >= 1
    assert figure(processes, "controlplane-2", "ramet_sandboxes", state="running") == 1
    assert figure(processes, host.name, "ramet_starts_total", kind="create", code="ok") == 2
    assert figure(processes, host.name, "ramet_captures_total", purpose="fork", code="ok") == 1
    served = set(
        re.findall(r"^# TYPE (ramet_\w+)", scrape(processes, "controlplane-1") + scrape(processes, host.name), re.M)
    )
    named = set(re.findall(r"`(ramet_\w+)`", (deployments.CHECKOUT / "docs/monitoring.md").read_text()))
    assert served == named - {"ramet_monitoring"}  # That one is a group of the inventory.
    assert {"host-1", "host-2"} <= set(processes.run(planes[0], "ramet", "host", "list").stdout.split())
    for container, subjects in ((planes[0], ("Database", "Keys")), (host, ("Store", "Layers", "Address", "Join"))):
        report = processes.run(container, "ramet", "doctor")
        assert report.returncode == 0 and set(subjects) <= set(re.findall(r"^ok +(\w+)", report.stdout, re.M)), report

    for command in ("layers", "hostagent"):
        (victim := service_in(processes, host, command)).kill()
        eventually(lambda: not is_alive(victim), f"{command} to end")
    processes.wait_for(host)
    assert service_in(processes, host, "layers") and count(parent) == 1

    # As `docker compose stop` does. Neither host can take the other's sandboxes.
    for each in hosts:
        processes.running[each.name].terminate()
    assert [processes.stop(each) for each in (*hosts, *planes)] == [0] * 4
    (other,) = (each for each in hosts if each is not host)
    for container in (*planes, other):
        processes.start(container)
    for container in (*planes, other):
        processes.wait_for(container)
    wait_for_hosts(processes, "controlplane-2", 1)
    assert count(Sandbox.connect(parent.sandbox_id, **LIFETIME)) == 2
    assert figure(processes, other.name, "ramet_store_bytes_total", store="s3", direction="read") > 0

    assert figure(processes, other.name, "process_open_fds", 4751) > 0
    for each in (*planes, *hosts):
        assert not [value for value in secrets.values() if value in processes.log(each.name)]


@pytest.mark.slow
def test_a_rolling_update_of_the_pods_keeps_a_sandbox_running(base_image, postgres, directory, secrets, monkeypatch):
    with ExitStack() as undo:
        s3 = undo.enter_context(running_s3(directory))
        manifests = kubernetes(directory, secrets, postgres.new_database(), s3.credentials)
        processes = Processes(directory)
        undo.callback(processes.close)
        plane = manifests.pod("Deployment", "controlplane")
        bucket = s3.environment(s3.new_bucket())  # The operator's own part of kustomization.yaml.
        hosts = [manifests.pod("DaemonSet", name) for name in ("host-a", "host-b")]
        hosts = [replace(host, environment=host.environment | bucket) for host in hosts]

        def start(*pods):
            for pod in pods:
                processes.start(pod)
            for pod in pods:
                processes.wait_for(pod)
                assert processes.passes(pod, pod.alive)

        for pod in (plane, *hosts):
            processes.give_address(pod.name)
        start(*hosts, plane)
        point_sdk_at(processes, "controlplane", secrets, monkeypatch)
        wait_for_hosts(processes, "controlplane", 2)
        sandbox = first_sandbox()
        start_counter(sandbox)
        (child,) = fork(sandbox)
        assert out(child, "hostname") == child.sandbox_id
        child.kill()

        first = busiest(processes, hosts)
        for host in (first, *(host for host in hosts if host is not first)):
            before = count(sandbox)
            assert figure(processes, host.name, "ramet_host_sandboxes") == 1
            assert processes.stop(host) == 0
            assert count(sandbox) == before + 1
            processes.give_address(host.name)
            start(host)
            wait_for_hosts(processes, "controlplane", 2)

        assert processes.stop(plane) == 0
        start(plane)  # With an empty home, and at the Service's address.
        assert count(Sandbox.connect(sandbox.sandbox_id)) == 5
        for pod in (plane, *hosts):
            assert "exception" not in {key for line in processes.records(pod.name) for key in line}
