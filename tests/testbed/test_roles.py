"""What the playbook refuses, and the roles that need no release. The tests share one VM, in this order."""

import re
from pathlib import Path

import pytest

from tests.testbed import lookalikes
from tests.testbed.inventory import DATA_DISK, SPARE_DISK
from tests.testbed.playbook import ANSIBLE, Playbook, footprint

BASICS = ("--tags", "packages,storage,firewall,kvm,hardening")


@pytest.fixture(scope="module")
def machine(stocked_machine):
    return stocked_machine


@pytest.fixture(scope="module")
def playbook(machine, tmp_path_factory):
    """No test here installs a release, so its name will do."""
    dist = tmp_path_factory.mktemp("dist")
    (dist / "x86_64").mkdir()
    (dist / "x86_64/SHA256SUMS").write_text(f"{'0' * 64}  wheels/ramet-1.0-py3-none-any.whl\n")
    return Playbook(machine, ramet_dist_dir=dist, storage_device=DATA_DISK)


def start_of(machine, disk):
    return machine.run(f"head -c 4M {disk} | sha256sum")


@pytest.mark.quick
def test_preflight_reports_every_problem_with_its_cure_and_changes_nothing(machine, playbook, tmp_path):
    machine.run(f"mkfs.ext4 -qF {SPARE_DISK} 64M")
    before = footprint(machine), start_of(machine, SPARE_DISK)
    run = playbook.run(
        storage_device=SPARE_DISK,
        storage_erase=DATA_DISK,
        ramet_address_pool="10.0.0.0/16",
        ramet_agent_port=22,
        ramet_jail_first_uid=1000,
        ramet_dist_dir=tmp_path,
        ramet_artifacts_dir=tmp_path,
        controlplane_bind="0.0.0.0",
        preflight_min_memory_mb=1 << 20,
    )
    assert run.status != 0
    assert "9 problem(s)" in run.prose, run.output
    for cause, cure in [
        (f"{SPARE_DISK} holds data (ext4)", f"storage_erase: {SPARE_DISK}"),
        ("holds 10.0.2.0/24, which is routed to eth0", "Set ramet_address_pool"),
        ("listens on port 22", "set ramet_agent_port"),
        ("gives to admin", "Set ramet_jail_first_uid"),
        ("has no " + str(tmp_path), "make dist ARCH=x86_64"),
        ("firecracker-v1.17.0-x86_64.tgz", "set firecracker_version"),
        (".x86_64.deb", "set overlaybd_sha256"),
        ("would listen on 0.0.0.0", "Set firewall_api_sources"),
        ("MiB of memory", "Use one with 1048576"),
    ]:
        assert re.search(f"{re.escape(cause)}((?! - ).)*{re.escape(cure)}", run.prose), (cause, run.output)
    assert (footprint(machine), start_of(machine, SPARE_DISK)) == before


@pytest.mark.parametrize(
    ("variables", "refusal"),
    [
        ({"storage_device": SPARE_DISK}, "holds data (of no known format)"),
        ({"storage_device": "/dev/nvme0n1", "storage_erase": "/dev/nvme0n1"}, "/dev/nvme0n1 is in use"),
        ({"storage_device": "/dev/disk/by-id/absent"}, "is not a disk of this host"),
        ({"storage_device": ""}, "/var/lib/ramet is on ext4"),
    ],
)
def test_storage_that_will_not_do_is_refused(machine, playbook, variables, refusal):
    machine.run(f"head -c 4M /dev/zero >{SPARE_DISK}; echo 'a database of its own kind' >{SPARE_DISK}")
    before = start_of(machine, SPARE_DISK)
    run = playbook.run("--tags", "storage", **variables)
    assert run.status != 0
    assert refusal in run.prose, run.output
    assert start_of(machine, SPARE_DISK) == before


@pytest.fixture(scope="module")
def prepared(machine, playbook):
    """The disk holds data, and the inventory gives it up. Another table stands for another program's rules."""
    machine.run(
        f"mkfs.ext4 -qF {DATA_DISK} 64M; head -c 8M /dev/zero >/swap; chmod 600 /swap; mkswap /swap; swapon /swap"
    )
    playbook.variables |= {"storage_erase": DATA_DISK, "firewall_api_sources": ["198.51.100.2"]}
    assert playbook.run(*BASICS).changes() > 0
    return playbook


@pytest.mark.quick
def test_the_basic_roles_prepare_a_host(prepared, host):
    volume = host.mount_point("/var/lib/ramet")
    assert volume.filesystem == "xfs"
    assert "prjquota" in volume.options
    host.check_output("cd /var/lib/ramet && echo kept >mine && cp --reflink=always mine clone")
    assert host.file("/dev/kvm").exists
    assert host.sysctl("net.ipv4.ip_forward") == 1
    assert "favordynmods" in host.mount_point("/sys/fs/cgroup").options
    assert host.check_output("swapon --show") == ""


def test_a_single_host_gets_past_the_tasks_that_are_for_clusters(prepared):
    run = prepared.run("--check", "--tags", "ramet,monitoring,smoke,client", path=ANSIBLE / "playbooks/site.yml")
    assert run.changes() > 0
    assert "Run the host agent" in run.output


def test_a_second_run_changes_nothing_and_does_not_erase_again(prepared, machine):
    machine.run("echo kept >/var/lib/ramet/mine")
    assert prepared.run(*BASICS).changes() == 0
    assert machine.run("cat /var/lib/ramet/mine") == "kept\n"


@pytest.mark.quick
def test_the_firewall_lets_in_only_what_it_should(prepared, machine):
    machine.copy_in([Path(__file__).with_name("knock.py")], "/opt/")
    assert set(machine.run("python3 /opt/knock.py").splitlines()) == {
        *("client to host: 22", "client to host: 4747", "stranger to host: 22"),
        "guest to client: 8080",
        *(f"root to loopback: {port}" for port in (22, 4747, 4749, 8080, 9862)),
        *(f"nobody to loopback: {port}" for port in (22, 4747, 8080)),
    }


def test_rules_that_were_written_but_never_loaded_are_loaded_and_other_tables_stay(prepared, machine):
    machine.run("nft add table inet neighbour; sed -i 's/dport { 22 }/dport { 22, 8443 }/' /etc/ramet-firewall.nft")
    assert prepared.run("--tags", "firewall", firewall_open_tcp_ports=[8443]).changes() == 1
    rules = machine.run("nft list ruleset")
    assert "8443" in rules
    assert "table inet neighbour" in rules


def test_a_firewall_that_would_cut_guests_off_is_reported(prepared, machine):
    machine.run("nft 'table ip other { chain f { type filter hook forward priority 0; policy drop; }; }'")
    try:
        assert "The nftables table ip other drops forwarded packets" in prepared.run("--tags", "firewall").prose
    finally:
        machine.run("nft delete table ip other")


class TestUpstreamReleases:
    """A web server in the VM plays GitHub. Its files are laid out like upstream's, and their programs do nothing."""

    URL = "http://127.0.0.1:8000"
    WRONG = "0" * 64

    @pytest.fixture(scope="class")
    @classmethod
    def releases(cls, machine, tmp_path_factory):
        directory = tmp_path_factory.mktemp("releases")
        lookalikes.write(directory, firecracker_versions=("1.17.0", "1.98.0", "1.99.0"))
        machine.copy_in([f"{directory}/"], "/srv/releases/")
        machine.run(
            "systemd-run --unit releases python3 -m http.server --bind 127.0.0.1 --directory /srv/releases 8000\n"
            "until (: </dev/tcp/127.0.0.1/8000); do sleep 1; done"
        )
        yield directory
        machine.run("systemctl stop releases")

    @pytest.fixture
    def install(self, prepared, releases):
        urls = dict.fromkeys(("firecracker_release_url", "overlaybd_release_url"), self.URL)
        urls |= {"overlaybd_release_api": f"{self.URL}/release.json", "overlaybd_package": lookalikes.OVERLAYBD}
        path = Path(__file__).with_name("downloads.yml")
        return lambda tag, **variables: prepared.run("--tags", tag, path=path, **(urls | variables))

    def test_a_pin_outweighs_the_checksum_beside_the_download(self, install, host):
        assert "checksum for" in install("firecracker").prose
        assert not host.file("/opt/ramet/firecracker/1.17.0").exists

    def test_a_local_file_with_the_wrong_checksum_is_refused(self, install, releases, host):
        run = install("firecracker", ramet_artifacts_dir=releases, overlaybd_sha256=self.WRONG)
        assert "and should have 06094a11" in run.prose, run.output
        assert not host.file("/opt/ramet/firecracker/1.17.0").exists

    def test_a_new_firecracker_is_installed_beside_the_old(self, install, host):
        for version in ("1.98.0", "1.99.0"):
            assert install("firecracker", firecracker_version=version).changes() > 0
        for version in ("1.98.0", "1.99.0"):
            assert host.check_output(f"/opt/ramet/firecracker/{version}/jailer") == f"jailer {version}"

    def test_overlaybd_is_checked_against_a_pin_or_else_the_published_digest(self, install, host):
        assert "checksum for" in install("overlaybd", overlaybd_sha256=self.WRONG).prose
        assert "has no digest for other.deb" in install("overlaybd", overlaybd_package="other.deb").prose
        assert not host.package("overlaybd").is_installed
        assert install("overlaybd").changes() > 0
        assert host.package("overlaybd").is_installed
