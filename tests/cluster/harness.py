"""A whole cluster on loopback: PostgreSQL, an S3 server, control planes, and hosts with real VMs."""

import itertools
import secrets
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.cable import Cable
from tests.postgres import Postgres
from tests.s3 import Proxy, running_s3
from tests.server import Agent, ControlPlane, Server, eventually, free_port

# Control planes reach an agent at this address, through its cable.
FAR_END = "127.0.0.2"
SMALL_DISK_MB = 2500


class _Layers(Server):
    def _arguments(self):
        return ["layers"]

    def start(self):
        self.spawn()
        eventually(lambda: "Serving" in self.output() or self.process.poll() is not None, "the layer endpoint", 300)
        assert self.process.poll() is None, self.output()


class Host:
    """An agent and its layer endpoint. All that they exchange with the rest of the cluster crosses cables."""

    def __init__(self, cluster, name, settings, small_disk):
        self.name, self._undo = name, ExitStack()
        directory = cluster.directory / name
        self.home = directory / "home"
        self.home.mkdir(parents=True)
        self._inside = self._mount_small_disk(directory / "home") if small_disk else []
        program = [*self._inside, sys.executable, "-m", "ramet"]
        port = free_port()
        to_agent, to_store = Cable(("127.0.0.1", port), FAR_END, port), Cable(("127.0.0.1", cluster.store.port))
        to_planes = [Cable(("127.0.0.1", plane.port)) for plane in cluster.planes]
        self._cables = [to_agent, to_store, *to_planes]
        for cable in self._cables:
            self._undo.callback(cable.close)
        settings = {
            **cluster.s3.settings(cluster.bucket),
            "s3_endpoint": f"http://127.0.0.1:{to_store.port}",
            "join_url": ",".join(f"http://127.0.0.1:{cable.port}" for cable in to_planes),
            "join_token_file": cluster.token_file,
            "host_id": name,
            "agent_address": FAR_END,
            "agent_port": port,
            "layers_port": free_port(),
            "uplink": "none",
            "warm_pool": 0,
            **settings,
        }
        self.agent, self.layers = Agent(directory, program, **settings), _Layers(directory, program, **settings)
        self.layers.log = directory / "layers-log"
        for service in (self.layers, self.agent):
            service.variables_for_process = cluster.s3.credentials
            service.log.touch()
            self._undo.callback(service.close)

    def _mount_small_disk(self, home):
        """It is a filesystem that only the host's own processes see. Returns the command that puts one there."""
        # Memory files stay on the real disk. Unlike a disk, a full tmpfs fails even the reading of a hole.
        script = f"""mount -t tmpfs -o size={SMALL_DISK_MB}m tmpfs "$0" && mkdir -p "$0/host/memory" "$0-memory" &&
        mount --bind "$0-memory" "$0/host/memory" && echo mounted && read line"""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = ["unshare", "-Urm", "sh", "-c", script, home]
        holder = self._undo.enter_context(subprocess.Popen(command, text=True, **pipes))
        if (said := holder.stdout.readline()) != "mounted\n":
            pytest.skip(f"cannot mount a small filesystem in a user namespace: {said}")
        self.home = Path(f"/proc/{holder.pid}/root{home}")
        return ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]

    def start(self):
        self.layers.start()
        self.agent.start()
        return self

    def partition(self):
        for cable in self._cables:
            cable.cut()

    def heal(self):
        for cable in self._cables:
            cable.mend()

    def power_off(self):
        """Its files stay, for `start`."""
        for service in (self.agent, self.layers):
            service.stop(signal.SIGKILL)
        for vm in self.agent.vms():
            with suppress(psutil.NoSuchProcess):
                vm.kill()

    def fill_disk(self, leave_mb=0):
        """Only for a host with a small disk."""
        assert self._inside
        # Shrinking is refused if the disk has grown meanwhile.
        eventually(lambda: self._resize(psutil.disk_usage(str(self.home)).used + (leave_mb << 20)), "a full disk")

    def free_disk(self):
        assert not self._inside or self._resize(SMALL_DISK_MB << 20)

    def _resize(self, size):
        """Far quicker than writing a file that fills it."""
        mount = ["mount", "--options-mode=ignore", "-o", f"remount,size={size}", "tmpfs", self.agent.home]
        return subprocess.run([*self._inside, *mount]).returncode == 0

    def sandbox_ids(self):
        """Those that it has a VM of."""
        return {path.name for path in self.home.glob("host/runs/*/*") if not path.suffix}

    def close(self):
        self._undo.close()


class Cluster:
    """`with Cluster(directory) as cluster:` runs it. `store` is the proxy through which all hosts reach S3."""

    def __init__(self, directory, planes=2, hosts=2, plane_settings=None, host_settings=None, small_disks=False):
        self.directory, self.planes, self.hosts = directory, [], []
        self._counts, self._small_disks = (planes, hosts), small_disks
        self._plane_settings, self._host_settings = plane_settings or {}, host_settings or {}
        self._undo, self._numbers = ExitStack(), itertools.count(1)

    def _secret(self, name, value):
        (self.directory / name).write_text(value)
        return self.directory / name

    def _start(self):
        self.s3 = self._undo.enter_context(running_s3(self.directory))
        self.bucket, self.store = self.s3.new_bucket(), self._undo.enter_context(Proxy(self.s3.port))
        self.postgres = self._undo.enter_context(Postgres())
        self.database_url = self.postgres.new_database()
        self.token_file = self._secret("join-token", secrets.token_hex(32))
        shared = {
            "database_url": self.database_url,
            "join_token_file": self.token_file,
            "api_key_file": self._secret("api-key", f"e2b_{secrets.token_hex(20)}"),
            "admin_key_file": self._secret("admin-key", secrets.token_hex(32)),
        }
        for number in range(1, self._counts[0] + 1):
            (directory := self.directory / f"plane-{number}").mkdir()
            self.planes.append(plane := ControlPlane(directory, **shared | self._plane_settings))
            plane.log.touch()
            self._undo.callback(plane.close)
        with ThreadPoolExecutor() as pool:
            list(pool.map(ControlPlane.start, self.planes))
        for number in range(self._counts[1]):
            self.add_host(agent_workers=number % 2)  # So that sandboxes move between the two kinds.
        if self.hosts:
            self.wait_for_base()

    def wait_for_base(self, timeout_s=600):
        """Until a control plane knows of it, every create gets a 503."""

        def knows(plane):
            return plane.http("POST", "/v2/sandboxes", json={"templateID": "absent"}).status_code == 404

        has_base = "SELECT 1 FROM templates WHERE name = 'base'"
        eventually(lambda: self.sql(has_base), "a host to store the base template", timeout_s)
        eventually(lambda: all(map(knows, self.planes)), "every control plane to know of the base template")

    def add_host(self, **settings):
        """Returns once every control plane would place a sandbox on it."""
        host = Host(self, f"host-{next(self._numbers)}", self._host_settings | settings, self._small_disks)
        self.hosts.append(host)
        self._undo.callback(host.close)
        self.wait_for(host.start())
        return host

    def remove_host(self, host):
        self.hosts.remove(host)
        host.close()
        self.admin("DELETE", f"/admin/v1/hosts/{host.name}").raise_for_status()
        shutil.rmtree(self.directory / host.name)

    def wait_for(self, *hosts):
        """Until each of these answers, in the eyes of every control plane that runs."""

        def all_answer():
            views = [self.admin("GET", "/admin/v1/hosts", plane=each) for each in self.planes if each.is_running]
            names = [{host["id"] for host in view.json() if host["answers"]} for view in views if view.is_success]
            return len(names) == len(views) and all(host.name in seen for host in hosts for seen in names)

        eventually(all_answer, "hosts to answer", 300)

    def admin(self, method, path, plane=None, **options):
        headers = {"X-Admin-Token": (self.directory / "admin-key").read_text()}
        return (plane or self.planes[0]).http(method, path, headers, **options)

    def cli(self, *arguments):
        """An operator's command, as on the first control plane's machine. It must succeed."""
        done = self.planes[0].cli(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def sql(self, statement):
        return self.postgres.sql(statement, self.database_url)

    def host_of(self, sandbox):
        """By the database's word."""
        ((name,),) = self.sql(f"SELECT host_id FROM sandboxes WHERE id = '{sandbox.sandbox_id}'")
        return next(host for host in self.hosts if host.name == name)

    def through(self, plane):
        """Options that send an SDK call, and the sandbox that it gives, through this control plane."""
        return {"api_url": plane.url, "sandbox_url": plane.url, "api_key": plane.variables["E2B_API_KEY"]}

    @property
    def variables(self):
        return self.planes[0].variables

    def mend(self):
        """Undo every fault, and start whatever was stopped."""
        self.store.mode = "well"
        if not self.postgres.is_running:
            self.postgres.start()
        for plane in self.planes:
            if not plane.is_running:
                plane.start()
        for host in self.hosts:
            host.heal()
            host.free_disk()
            for service in (host.layers, host.agent):
                if not service.is_running:
                    service.start()
        self.wait_for(*self.hosts)

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self._undo.close()
            raise
        return self

    def __exit__(self, *_):
        self._undo.close()
