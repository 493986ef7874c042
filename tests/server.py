"""A real `ramet up`, or the two services, for a test to drive, and what can be seen of it from outside."""

import os
import secrets
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import trustme

DOMAIN = "ramet.localhost"


def eventually(condition, what="the condition", timeout_s=60):
    """The deadline only turns a hang into a message. It asserts no speed."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def eventually_none(leftovers, timeout_s=60):
    """Like `eventually`, and the failure lists what is left."""
    with suppress(AssertionError):
        eventually(lambda: not leftovers(), timeout_s=timeout_s)
    assert not leftovers(), leftovers()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Authority:
    """A local certificate authority. `Server(directory, **authority.settings)` serves TLS under DOMAIN.

    A client trusts it by SSL_CERT_FILE or NODE_EXTRA_CA_CERTS. tests/resolver.py helps it to find the names.
    """

    def __init__(self, directory):
        self._ca, self.file = trustme.CA(), directory / "ca.pem"
        self._ca.cert_pem.write_to_path(self.file)
        self.cert_file, self.key_file = directory / "cert.pem", directory / "key.pem"
        self.settings = {"domain": DOMAIN, "tls_cert_file": self.cert_file, "tls_key_file": self.key_file}
        self.variables = dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(self.file))
        self.issue()

    def issue(self):
        leaf = self._ca.issue_cert(f"*.{DOMAIN}")
        leaf.cert_chain_pems[0].write_to_path(self.cert_file)
        leaf.private_key_pem.write_to_path(self.key_file)

    def context(self):
        return ssl.create_default_context(cafile=self.file)


class Server:
    def __init__(self, directory, program=(sys.executable, "-m", "ramet"), **settings):
        self.home, self.log, self.program = directory / "home", directory / "log", list(program)
        self.settings, self.port, self.process = settings, 0, None
        self.variables_for_process = {}

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def _environment(self):
        own = {f"RAMET_{name.upper()}": str(value) for name, value in self.settings.items()}
        return os.environ | {"RAMET_HOME": str(self.home)} | own | self.variables_for_process

    def cli(self, *arguments):
        command = [*self.program, *arguments]
        return subprocess.run(command, env=self._environment(), cwd="/", capture_output=True, text=True)

    def _arguments(self):
        return ["up", "--port", str(self.port)]

    def spawn(self):
        """A restart keeps the port, so that SDK objects from before it still work."""
        self._log_start = self.log.stat().st_size if self.log.exists() else 0
        with self.log.open("a") as log:
            command = [*self.program, *self._arguments()]
            self.process = subprocess.Popen(command, env=self._environment(), cwd="/", stdout=log, stderr=log)

    def start(self, **settings):
        self.settings |= settings
        self.spawn()
        eventually(lambda: "is ready" in self.output() or self.process.poll() is not None, "Ramet to start", 1800)
        assert self.process.poll() is None, self.output()
        if not self.port:
            self._learn_address()
        return self

    def _learn_address(self):
        lines = map(shlex.split, self.cli("env").stdout.splitlines())
        self.variables = dict(words[1].split("=", 1) for words in lines if words[0] == "export")
        self.url = self.variables.get("E2B_API_URL") or f"https://api.{self.variables['E2B_DOMAIN']}"
        self.port = int(self.url.rpartition(":")[2])

    def output(self):
        return self.log.read_bytes()[self._log_start :].decode()

    def stop(self, how=signal.SIGTERM):
        """Fails if anything that Ramet started outlives it."""
        descendants = self.descendants()
        self.process.send_signal(how)
        status = self.process.wait(120)
        eventually(lambda: not any(map(is_alive, descendants)), "Ramet's processes to end")
        return status

    def close(self):
        if self.is_running:
            self.stop(signal.SIGKILL)
        log = self.log.read_text()
        print(log)
        assert "Traceback" not in log

    def http(self, method, path, headers=None, **options):
        headers = {"X-API-KEY": self.variables["E2B_API_KEY"]} | (headers or {})
        return httpx.request(method, self.url + path, headers=headers, trust_env=False, timeout=60, **options)

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def vms(self):
        found = []
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                found += [process] if process.name().startswith("qemu-system") else []
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def peak_memory_mb(self):
        """Since the last call."""
        status = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024

    def files(self, pattern="*"):
        """Those that belong to sandboxes and snapshots. A spare memory file comes and goes by itself."""
        paths = (path for part in ("host", "blobs") for path in (self.home / part).rglob(pattern))
        return {path for path in paths if not path.is_dir() and not ("memory" in path.parts and path.suffix)}

    def at_rest(self):
        """The files once every upload is done."""
        eventually(lambda: not list(self.home.glob("host/snapshots/*")), "uploads to finish")
        return self.files()


class ControlPlane(Server):
    def _arguments(self):
        return ["controlplane"]

    def _environment(self):
        return super()._environment() | {"RAMET_PORT": str(self.port)}


class Agent(Server):
    """Its VMs outlive it, so they are found by the home that their command lines name."""

    def _arguments(self):
        return ["hostagent"]

    def _learn_address(self):
        self.port = self.settings["agent_port"]

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(120)

    def vms(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.name().startswith("qemu-system") and f"{self.home}/" in " ".join(process.cmdline())
                found += [process] if ours and is_alive(process) else []
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def close(self):
        try:
            super().close()
        finally:
            for vm in self.vms():
                with suppress(psutil.NoSuchProcess):
                    vm.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_services(directory, plane_settings=None, **agent_settings):
    services = Services(directory, plane_settings, **agent_settings)
    try:
        yield services.start()
    finally:
        services.close()
        shutil.rmtree(directory)


class Services:
    """`ramet hostagent` and `ramet controlplane`. Each is a Server, to start, stop or kill (`stop(SIGKILL)`) alone."""

    def __init__(self, directory, plane_settings=None, **agent_settings):
        self.token_file = directory / "agent-token"
        self.token_file.write_text(secrets.token_hex(32))
        link = {"agent_port": free_port(), "agent_token_file": self.token_file}
        for name in ("agent", "plane"):
            (directory / name).mkdir()
            (directory / name / "log").touch()
        # The rootless uplink ends with its agent.
        self.agent = Agent(directory / "agent", **{"uplink": "none", "warm_pool": 0} | link | agent_settings)
        self.plane = ControlPlane(directory / "plane", **link | (plane_settings or {}))

    @property
    def variables(self):
        return self.plane.variables

    def start(self):
        self.agent.start()
        self.plane.start()
        return self

    def close(self):
        try:
            self.plane.close()
        finally:
            self.agent.close()
