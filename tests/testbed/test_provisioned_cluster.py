"""A cluster from three bare servers, and its operation. The tests share the servers, in this order."""

import json
import os
import shlex
import subprocess
import sys
import tarfile
from contextlib import contextmanager

import pytest
import testinfra
from e2b import Sandbox

from tests.e2e.helpers import count, start_counter
from tests.host.helpers import LIFETIME, PATIENT, checksums, scribble, sh
from tests.resolver import preloaded
from tests.s3 import find_weed
from tests.server import eventually, free_port
from tests.testbed import inventory, releases
from tests.testbed.conftest import KEPT, SUITE
from tests.testbed.playbook import footprint
from tests.testbed.rack import CONTROL, SANDBOX_HOSTS, Rack, dist

A_DAY = {**LIFETIME, "timeout": 24 * 3600}
NEXT_VERSION = "99.0.0"
SERVICES = {
    CONTROL: ["ramet-controlplane", "postgresql", "ramet-s3", "nfs-server", "haproxy", "prometheus"],
    **{
        name: ["ramet-hostagent", "ramet-layers", *(["overlaybd-tcmu"] if inventory.artifacts() else [])]
        for name in SANDBOX_HOSTS
    },
}


@pytest.fixture(scope="module")
def rack():
    rack = Rack(KEPT or f"rack-{os.getpid()}", SUITE)
    rack.add_s3(find_weed())
    try:
        rack.switch_on()
        # A rack that was kept is set up already, and may be on a later release.
        if not (KEPT and (rack.client / "env").exists() and rack.control.run("ls /etc/ramet", check=False)):
            assert rack.play("site", "-v", "--diff").changes() > 0
        yield rack
    finally:
        if not KEPT:
            rack.destroy()


def on(rack, name):
    machine = rack.machines[name]
    return testinfra.get_host(f"ssh://{machine.name}", ssh_config=str(machine.ssh_config), timeout=300)


def client_variables(rack):
    listed = subprocess.check_output(["sh", "-c", f". {shlex.quote(str(rack.client))}/env; env"], env={}, text=True)
    return dict(line.split("=", 1) for line in listed.splitlines() if line.startswith(("E2B_", "SSL_")))


@contextmanager
def sdk(rack, monkeypatch):
    """With what site.yml left for clients, through a tunnel to the balancer."""
    variables, port = client_variables(rack), free_port()
    assert variables["E2B_API_URL"] == f"http://{rack.addresses[CONTROL]}:80"
    for name, value in variables.items():
        monkeypatch.setenv(name, value.replace(variables["E2B_API_URL"], f"http://127.0.0.1:{port}"))
    with rack.control.forwarding(inward={port: 80}):
        yield


def sql(rack, query):
    return rack.control.run(f"cd /; runuser -u postgres -- psql -Atc {shlex.quote(query)} ramet").split()


def host_of(rack, sandbox):
    """By the database's word, and by which agent has its VM."""
    (name,) = sql(rack, f"SELECT host_id FROM sandboxes WHERE id = '{sandbox.sandbox_id}'")
    assert sandbox.sandbox_id in rack.machines[name].run("find /var/lib/ramet/agent/host/runs")
    return name


def main_pids(rack):
    units = {name: " ".join(SERVICES[name]) for name in rack.machines}
    return {name: rack.machines[name].run(f"systemctl show -p InvocationID {units[name]}") for name in units}


def versions(rack):
    links = (machine.run("readlink /opt/ramet/current") for machine in rack.machines.values())
    return {link.rpartition("/")[2].partition("-")[0] for link in links}


class Witness:
    """A sandbox with a process and files that exist nowhere else, forked from one that was prepared."""

    def __init__(self):
        parent = Sandbox.create(**A_DAY)
        self.pid, self.counted = start_counter(parent), 0
        scribble(parent, "kept")
        self.sums = checksums(parent)
        (child,) = parent.fork(count=1, **A_DAY)
        self.sandbox_id = child.sandbox_id
        parent.kill(**PATIENT)

    def check(self):
        sandbox = Sandbox.connect(self.sandbox_id, **A_DAY)
        self.counted += 1
        assert self.pid in [process.pid for process in sandbox.commands.list(**PATIENT)]
        assert (count(sandbox), checksums(sandbox)) == (self.counted, self.sums)
        return sandbox


@pytest.mark.parametrize("name", SERVICES)
def test_each_server_runs_its_own_services_and_no_others(rack, name):
    host = on(rack, name)
    for service in (*SERVICES[name], "ramet-firewall", "prometheus-node-exporter"):
        assert host.service(service).is_enabled, service
        assert host.service(service).is_running, service
    assert not host.service("ramet-hostagent" if name == CONTROL else "ramet-controlplane").is_running


def test_sandbox_hosts_have_the_export_and_only_the_secrets_they_need(rack):
    for name in SANDBOX_HOSTS:
        host = on(rack, name)
        assert "nconnect=16" in host.mount_point("/mnt/ramet-shared").options
        assert host.file("/etc/ramet/secrets").listdir() == ["join-token"]
        assert "Permission denied" in host.run("runuser -u admin cat /etc/ramet/secrets/join-token").stderr
        assert "192.168.77.0/24:2049" in host.check_output("grep RAMET_EGRESS_DENY /etc/ramet/hostagent.env")
    assert "Too slow: 192.168.77.10:/ reads at" in " ".join(rack.log.read_text().split())


def test_the_database_is_reached_over_tls(rack):
    query = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'ramet'"
    assert sql(rack, query) == ["t"]


def test_the_firewall_opens_a_service_to_the_cluster_alone(rack):
    """The stranger is the same server under an address outside cluster_network."""
    knock = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 20, (sys.argv[3], 0))"
    name, stranger = SANDBOX_HOSTS[0], "198.51.100.7"
    host, control = on(rack, name), rack.addresses[CONTROL]
    host.check_output(f"ip address replace {stranger}/32 dev eth1")
    rack.control.run(f"ip route replace {stranger} dev eth1")
    try:
        assert host.run("python3 -c %s %s 22 %s", knock, control, stranger).succeeded
        for port in ("2049", "4747", "5432", "8333"):
            assert host.run("python3 -c %s %s %s %s", knock, control, port, rack.addresses[name]).succeeded, port
            assert "timed out" in host.run("python3 -c %s %s %s %s", knock, control, port, stranger).stderr, port
    finally:
        host.check_output(f"ip address delete {stranger}/32 dev eth1")


def test_prometheus_scrapes_every_service(rack):
    def targets():
        fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9090/api/v1/targets').read().decode())"
        found = json.loads(rack.control.run(f"python3 -c {shlex.quote(fetch)}"))["data"]["activeTargets"]
        return {target["scrapeUrl"].split("/")[2] for target in found if target["health"] == "up"}

    ports = {CONTROL: (4750, 9100), **dict.fromkeys(SANDBOX_HOSTS, (4751, 4752, 9100))}
    expected = {f"{rack.addresses[name]}:{port}" for name in ports for port in ports[name]}
    eventually(lambda: expected <= targets(), "Prometheus to scrape every service", 600)


def test_another_run_changes_nothing(rack):
    before = main_pids(rack)
    assert rack.play("site", "-vvv", "--diff", "--skip-tags=smoke").changes() == 0
    assert main_pids(rack) == before


def test_no_secret_is_in_the_playbooks_output_or_a_journal(rack):
    logs = rack.log.read_text() + "".join(each.run("journalctl --output cat") for each in rack.machines.values())
    names = rack.control.run("ls /etc/ramet/secrets").split()
    assert len(names) >= 6
    assert [name for name in names if rack.control.run(f"cat /etc/ramet/secrets/{name}").strip() in logs] == []


def test_the_fleet_commands_work_from_the_same_inventory(rack, tmp_path):
    def fleet(command, *arguments):
        sources = [f"--inventory={path}" for path in rack.inventories()]
        return subprocess.check_output(
            [sys.executable, "-m", "ramet", "fleet", command, *sources, *arguments], text=True
        )

    reports = [json.loads(line) for line in fleet("status", "--json").splitlines()]
    assert {it["host"]: it["state"] for it in reports} == {CONTROL: None, **dict.fromkeys(SANDBOX_HOSTS, "ready")}
    assert sorted(fleet("run", "--sudo", "whoami").splitlines()) == [f"{name:9} | root" for name in rack.machines]
    assert {json.loads(line)["host"] for line in fleet("logs", "--json", "--since=-24h").splitlines()} == {*SERVICES}

    assert "may be switched off" in fleet("drain", SANDBOX_HOSTS[0], "--patience=600")
    assert "takes sandboxes" in fleet("drain", SANDBOX_HOSTS[0], "--undo")

    with tarfile.open(fleet("bundle", f"--output={tmp_path}/bundle.tar.gz", "--lines=500").strip()) as archive:
        everything = "".join(archive.extractfile(entry).read().decode() for entry in archive)
    assert "RAMET_HOST_ID=sandbox-2" in everything
    assert [value for value in rack.control.run("cat /etc/ramet/secrets/*").split() if value in everything] == []


def test_a_missing_guest_kernel_is_named_by_verify_and_mended_by_site(rack):
    host = rack.machines[SANDBOX_HOSTS[1]]
    kernel = host.run(
        '. /etc/ramet/hostagent.env; rm "$RAMET_IMAGES/kernel/vmlinuz"; echo $RAMET_IMAGES/kernel/vmlinuz'
    )
    run = rack.play("verify", verify_smoke=False)
    assert (run.status != 0, run.recap["failed"], run.recap["changed"]) == (True, 1, 0), run.output
    assert f"{kernel.strip()} is missing" in run.prose
    assert rack.play("site", "--limit", SANDBOX_HOSTS[1], "--skip-tags=smoke").changes() > 0
    assert rack.play("verify", verify_smoke=False).changes() == 0


def test_a_fork_lives_through_an_upgrade_a_rollback_and_the_drain_of_its_host(rack, monkeypatch):
    (first,) = versions(rack)
    later = releases.with_version(dist(), NEXT_VERSION, rack.directory / "next")
    with sdk(rack, monkeypatch):
        witness, paused = Witness(), Witness()
        paused.check().pause(**PATIENT)
        sandbox = witness.check()
        command = sandbox.commands.run("until test -e go; do sleep 5; done; echo done", background=True, timeout=0)
        command.disconnect()
        origin = host_of(rack, sandbox)

        assert rack.play("upgrade", "--skip-tags=smoke", ramet_dist_dir=later).changes() > 0
        assert versions(rack) == {NEXT_VERSION}
        assert host_of(rack, witness.check()) == origin
        command = sandbox.commands.connect(command.pid, timeout=0, **PATIENT)
        sh(sandbox, "touch go")
        assert command.wait().stdout == "done\n"

        assert rack.play("rollback", ramet_dist_dir=later, rollout_smoke=False).changes() > 0
        assert versions(rack) == {first}
        paused.check().kill(**PATIENT)

        assert rack.play("drain", f"--extra-vars=cluster_targets={origin}").changes() > 0
        assert {origin, host_of(rack, witness.check())} == set(SANDBOX_HOSTS)
        rack.control.run(f"ramet host uncordon {origin}")
        sandbox.kill(**PATIENT)


def test_a_host_that_fails_with_new_settings_goes_back_and_the_next_is_left_alone(rack):
    first, second = (rack.machines[name] for name in SANDBOX_HOSTS)
    before = first.run("cat /etc/ramet/hostagent.env"), main_pids(rack)[SANDBOX_HOSTS[1]]
    settings = rack.variables["hostagent_settings"] | {"dns_servers": ["nonsense"]}
    run = rack.play("upgrade", "--limit=ramet_sandbox", hostagent_settings=settings)
    assert run.status != 0
    assert f"failed on {SANDBOX_HOSTS[0]}, as shown above. It is back on" in run.prose, run.output
    assert (first.run("cat /etc/ramet/hostagent.env"), main_pids(rack)[SANDBOX_HOSTS[1]]) == before
    assert "nonsense" not in second.run("cat /etc/ramet/hostagent.env")
    assert first.run("systemctl is-active ramet-hostagent") == "active\n"


def test_a_backup_is_restored_onto_a_wiped_control_host(rack, monkeypatch, tmp_path):
    with sdk(rack, monkeypatch):
        running, paused = Witness(), Witness()
        paused.check().pause(**PATIENT)
    rack.play("backup", "-vvv", backup_dir=tmp_path).changes()
    (backup,) = tmp_path.iterdir()
    assert backup.stat().st_mode & 0o777 == 0o600

    rack.reinstall(CONTROL)
    before, refused = footprint(rack.control), rack.play("site")
    assert refused.status != 0
    assert "Run restore.yml with a backup" in refused.prose, refused.output
    assert footprint(rack.control) == before

    key = client_variables(rack)["E2B_API_KEY"]
    assert rack.play("restore", "-v", backup_file=backup).changes() > 0
    assert client_variables(rack)["E2B_API_KEY"] == key
    with sdk(rack, monkeypatch):
        for witness in (running, paused):
            witness.check().kill(**PATIENT)


def test_a_host_is_removed_and_joins_again(rack):
    name = SANDBOX_HOSTS[1]
    assert rack.play("remove", f"--extra-vars=cluster_targets={name}").changes() > 0
    assert sql(rack, "SELECT id FROM hosts") == [SANDBOX_HOSTS[0]]
    assert not on(rack, name).service("ramet-hostagent").is_running
    assert rack.play("onboard", "--limit", name).changes() > 0
    assert sql(rack, "SELECT id || ':' || state FROM hosts ORDER BY id") == [f"{each}:ready" for each in SANDBOX_HOSTS]


def test_with_a_domain_a_client_needs_only_the_url_and_the_key(rack, tmp_path):
    port = free_port()
    domain = {"cluster_domain": "ramet.localhost", "cluster_balancer_port": port}
    assert rack.play("site", "--limit", CONTROL, "--skip-tags=smoke", **domain).changes() > 0
    assert rack.play("site", "--tags=tls", "--limit", CONTROL, **domain).changes() == 0
    given = client_variables(rack)
    variables = {name: given[name] for name in ("E2B_API_URL", "E2B_API_KEY", "SSL_CERT_FILE")}
    assert variables["E2B_API_URL"] == f"https://api.ramet.localhost:{port}"
    program = (
        "from e2b import Sandbox\n"
        "with Sandbox.create(timeout=3600, request_timeout=900) as box:\n"
        "    print(box.commands.run('echo over TLS', timeout=0, request_timeout=900).stdout)"
    )
    with rack.control.forwarding(inward={port: port}):
        said = subprocess.check_output([sys.executable, "-c", program], env=variables | preloaded(tmp_path), text=True)
    assert said.strip() == "over TLS"
