"""A whole onboarding, and what must hold after it. The tests share one VM, in this order."""

import os
import shlex
import subprocess

import pytest

from tests.testbed import inventory, workbench
from tests.testbed.playbook import Playbook, footprint

OF_E2E = " ".join(f"tests/e2e/test_{name}.py" for name in ("lifecycle_options", "rollouts", "runs"))
SUITES = os.environ.get("RAMET_TEST_PYTEST", f'tests/contract tests/host {OF_E2E} -m "not slow"')
PRODUCTION = inventory.artifacts() is not None
SERVICES = [
    *("ramet-firewall", "ramet-kvm", "ramet-hardening", "ramet-hostagent", "ramet-controlplane"),
    *(("ramet-layers", "overlaybd-tcmu") if PRODUCTION else ()),
]
ONBOARDED_BEFORE = "RAMET_TEST_KEEP names a VM that was onboarded before"
production_only = pytest.mark.skipif(not PRODUCTION, reason=f"{inventory.NO_ARTIFACTS}, so the host has QEMU and qcow2")


@pytest.fixture(scope="module")
def machine(lasting_machine):
    return lasting_machine


@pytest.fixture(scope="module")
def playbook(machine):
    return Playbook(machine, **inventory.variables())


@pytest.fixture(scope="module")
def runs(machine, playbook):
    """Onboards the VM. A bare one has its first run cut off in the longest task, and finished by a second."""
    cut_off = [playbook.run_until("Install the wheels", "-vvv", "--diff")] if is_bare(machine) else []
    last = playbook.run("-vvv", "--diff")
    last.changes()
    return [*cut_off, last]


@pytest.fixture(autouse=True)
def onboarded(request):
    if request.function is not test_check_mode_foresees_an_onboarding_and_changes_nothing:
        request.getfixturevalue("runs")


def is_bare(machine):
    return not machine.run("ls /opt/ramet", check=False)


def main_pids(machine):
    return machine.run(f"systemctl show --property MainPID,InvocationID {' '.join(SERVICES)}")


def sdk(machine, code):
    """Runs Python against the API as an operator would: with what `sudo ramet env` prints, and the installed SDK."""
    program = f"from e2b import Sandbox\nslow = dict(request_timeout=1800)\n{code}"
    return machine.run(f'eval "$(ramet env)"; /opt/ramet/current/venv/bin/python -c {shlex.quote(program)}').strip()


def test_check_mode_foresees_an_onboarding_and_changes_nothing(machine, playbook):
    if not is_bare(machine):
        pytest.skip(ONBOARDED_BEFORE)
    before = footprint(machine)
    assert playbook.run("--check", "--diff").changes() > 20
    assert footprint(machine) == before
    assert machine.run(f"wipefs {inventory.DATA_DISK}") == ""


def test_a_run_that_was_cut_off_is_finished_by_the_next(runs):
    if len(runs) == 1:
        pytest.skip(ONBOARDED_BEFORE)
    cut_off, finishing = runs
    assert "Install the wheels" in cut_off.output, cut_off.output[-6000:]
    assert not cut_off.recap
    assert finishing.changes() > 0


@pytest.mark.parametrize("name", SERVICES)
def test_service_is_enabled_and_running(host, name):
    assert host.service(name).is_enabled
    assert host.service(name).is_running


def test_no_secret_is_in_the_playbooks_output_or_the_journal(runs, host):
    logs = "".join(run.output for run in runs) + host.check_output("journalctl --output cat")
    for path in ("/etc/ramet/agent-token", "/var/lib/ramet-controlplane/api-key"):
        secret = host.file(path).content_string.strip()
        assert len(secret) >= 32
        is_logged = secret in logs  # Kept out of the assertion, which would print it.
        assert not is_logged, path
        assert "Permission denied" in host.run(f"runuser -u admin cat {path}").stderr


def test_services_hold_only_the_privileges_they_need(host):
    def status(service):
        pid = host.check_output(f"systemctl show --value --property MainPID {service}")
        return dict(
            line.split(":\t", 1) for line in host.check_output(f"cat /proc/{pid}/status").splitlines() if ":\t" in line
        )

    plane, agent = status("ramet-controlplane"), status("ramet-hostagent")
    assert plane["Uid"].split()[0] == str(host.user("ramet").uid) != "0"
    assert int(plane["CapBnd"], 16) == 0
    cap_sys_module = 1 << 16
    assert not int(agent["CapBnd"], 16) & cap_sys_module
    for process in (plane, agent):
        assert (process["NoNewPrivs"], process["Seccomp"]) == ("1", "2")


def test_only_ssh_listens_beyond_loopback(host):
    addresses = {line.split()[3] for line in host.check_output("ss -Hltn").splitlines()}
    assert {"127.0.0.1:4747", "127.0.0.1:4748"} <= addresses
    assert {address for address in addresses if not address.startswith("127.0.0.1:")} <= {"0.0.0.0:22", "[::]:22"}


@production_only
def test_firecracker_and_its_jailer_are_roots_alone(host, playbook):
    version = playbook.variables["firecracker_version"]
    for program in ("firecracker", "jailer"):
        file = host.file(f"/opt/ramet/firecracker/{version}/{program}")
        assert (file.user, file.mode) == ("root", 0o755)
        assert version in host.check_output(f"{file.path} --version")


@production_only
@pytest.mark.parametrize("port", [9862, 4749])
def test_only_root_reaches_the_endpoints_that_ask_for_no_secret(host, port):
    connect = f"bash -c ': </dev/tcp/127.0.0.1/{port}'"
    assert host.run(connect).succeeded
    assert "refused" in host.run(f"runuser -u ramet -- {connect}").stderr


@pytest.mark.parametrize("options", [(), ("--check",)], ids=["for real", "in check mode"])
def test_another_run_changes_nothing(machine, playbook, options):
    before = main_pids(machine)
    assert playbook.run(*options).changes() == 0
    assert main_pids(machine) == before


def test_after_a_reboot_a_paused_sandbox_resumes_and_nothing_needs_changing(machine, playbook, host):
    paused = sdk(
        machine,
        "box = Sandbox.create(timeout=3600, **slow)\n"
        "box.files.write('/dev/shm/note', 'from before', **slow)\n"
        "box.pause(**slow)\n"
        "Sandbox.create(timeout=3600, **slow)\n"  # A running VM must not hold up the shutdown.
        "print(box.sandbox_id)",
    )
    machine.reboot()
    assert host.check_output("systemctl is-system-running") == "running"
    assert [name for name in SERVICES if not host.service(name).is_running] == []
    resume = (
        f"box = Sandbox.connect({paused!r}, **slow)\nprint(box.files.read('/dev/shm/note', **slow))\nbox.kill(**slow)"
    )
    assert sdk(machine, resume) == "from before"
    assert playbook.run().changes() == 0


def test_the_contract_and_sdk_suites_pass_on_it(machine, capfd):
    # For the tests' images. The registry is only unpacked, since installing it would start a service.
    machine.run(
        "DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends busybox-static musl-tools\n"
        "cd $(mktemp -d); apt-get download docker-registry; dpkg-deb -x *.deb .\n"
        "cp usr/bin/docker-registry /usr/local/bin/"
    )
    workbench.sync(machine)
    command = [*machine.ssh_command(), machine.name, workbench.in_source_tree(f"pytest --timeout 3600 {SUITES}")]
    with capfd.disabled():
        status = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
    assert status == 0, f"The suites failed inside the VM. If their report above breaks off, see {machine.console}."
