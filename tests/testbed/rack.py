"""The cluster of ansible/inventories/testbed, as three emulated servers on a private network."""

import hashlib
import json
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from tests.testbed import bytecode, image, inventory
from tests.testbed.image import cache
from tests.testbed.lan import Lan
from tests.testbed.machine import Machine
from tests.testbed.playbook import ANSIBLE, Run, ansible_playbook, connection_to
from tests.testbed.workbench import REPOSITORY

INVENTORY = ANSIBLE / "inventories/testbed/hosts.yml"
CONTROL, SANDBOX_HOSTS = "control", ("sandbox-1", "sandbox-2")
# Emulation inside emulation can hold a service up for this long.
PATIENCE_S = 300


def dist() -> Path:
    return Path(os.environ.get("RAMET_TEST_DIST", REPOSITORY / "dist")).absolute()


def _addresses(group: dict) -> dict[str, str]:
    found = {name: host["cluster_address"] for name, host in (group.get("hosts") or {}).items() if host}
    for child in (group.get("children") or {}).values():
        found |= _addresses(child or {})
    return found


class Rack:
    def __init__(self, name: str, suite: str) -> None:
        self.suite, self.directory = suite, cache() / "racks" / name
        self.log, self.client = self.directory / "playbook.log", self.directory / "client"
        self.machines = {host: Machine(f"{name}-{host}") for host in (CONTROL, *SANDBOX_HOSTS)}
        self.control = self.machines[CONTROL]
        self.addresses = _addresses({"children": yaml.safe_load(INVENTORY.read_text())})
        self._lan = Lan(self.machines[SANDBOX_HOSTS[0]], [self.control, self.machines[SANDBOX_HOSTS[1]]])
        self.groups: dict[str, list[str]] = {}
        self.variables = inventory.variables() | {
            "ramet_dist_dir": dist(),
            "cluster_client_dir": self.client,
            "cluster_patience_s": 6 * PATIENCE_S,
            "shared_storage_measure_mb": 64,
            "balancer_check_timeout_s": PATIENCE_S,
            "monitoring_scrape_interval_s": 60,
            "controlplane_settings": dict.fromkeys(("host_silent_s", "replica_silent_s", "move_wait_s"), PATIENCE_S)
            | {"database_timeout_s": 60, "poll_interval_s": 10},
        }
        self.variables["hostagent_settings"] |= {"warm_pool": 0, "spare_jails": 1}
        self.variables["hostagent_settings"] |= dict.fromkeys(
            ("host_silent_s", "store_patience_s", "manifest_wait_s"), PATIENCE_S
        )
        self.directory.mkdir(parents=True, exist_ok=True)

    def add_s3(self, weed: str) -> None:
        """The control host also serves S3, from this SeaweedFS packed as upstream packs its own."""
        (artifacts := self.directory / "artifacts").mkdir(exist_ok=True)
        for file in inventory.artifacts().iterdir() if inventory.artifacts() else ():
            (artifacts / file.name).unlink(missing_ok=True)
            (artifacts / file.name).symlink_to(file)
        if not (path := artifacts / "linux_amd64.tar.gz").exists():
            with tarfile.open(artifacts / "partial", "w:gz", compresslevel=1, dereference=True) as archive:
                archive.add(weed, "weed")
            (artifacts / "partial").rename(path)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        self.variables |= {"ramet_artifacts_dir": artifacts, "s3_server_sha256": digest}
        self.groups["ramet_s3"] = [CONTROL]

    def switch_on(self) -> None:
        """Boots the servers that are not running: bare the first time, and later as their disks were left."""
        bytecode.compile_wheels(dist())
        # The first is the hub, whose sockets the others plug into.
        off = [host for host in (*SANDBOX_HOSTS, CONTROL) if not self.machines[host].pid]
        for host in off:
            self._power_on(host)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._set_up, off))

    def reinstall(self, host: str) -> None:
        """Cuts the power, and brings the server back with a bare system. Its data disk stays."""
        self.machines[host].run("sync")
        self.machines[host].wipe_system()
        self.switch_on()

    def destroy(self) -> None:
        for machine in self.machines.values():
            machine.destroy()

    def _power_on(self, host: str) -> None:
        machine = self.machines[host]
        machine.directory.mkdir(parents=True, exist_ok=True)
        disks, devices = [bytecode.make_disk(machine)], self._lan.devices(machine, self.addresses[host])
        # With fewer real cores than emulated ones, a server's CPUs would spin while they wait for each other.
        machine.power_on(image.ensure_built(self.suite), cpus=1, memory_mb=4096, disks=disks, devices=devices)

    def _set_up(self, host: str) -> None:
        machine = self.machines[host]
        machine.await_login()
        bytecode.mount(machine)
        # Emulated, idle services would take half of the CPU from the playbooks.
        machine.run("systemctl set-property ssh.service CPUWeight=400")
        self._lan.configure(machine, self.addresses[host])

    def inventories(self, **overrides: object) -> list[Path]:
        """The shared one, and one that says how to reach these servers."""
        hosts = {
            host: {"ansible_host": machine.name, **connection_to(machine), **self.variables, **overrides}
            for host, machine in self.machines.items()
        }
        groups = {name: {"hosts": dict.fromkeys(members)} for name, members in self.groups.items()}
        path = self.directory / "connections.json"
        path.write_text(json.dumps({"ramet": {"hosts": hosts, "children": groups}}, default=str))
        return [INVENTORY, path]

    def play(self, name: str, *options: str, **overrides: object) -> Run:
        return ansible_playbook([f"playbooks/{name}.yml", *options], self.inventories(**overrides), self.log)
