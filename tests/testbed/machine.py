"""One testbed VM. All its state is in a directory, so any process can find it again by name."""

import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hostagent.programs import find
from ramet.config import Settings
from ramet.errors import SetupError
from tests.testbed import qemu
from tests.testbed.image import Image, cache

BOOT_TIMEOUT_S = 900
SPARE_DISKS = {"data": "40G", "spare": "20G"}
_PYTHON_PACKAGES = "/usr/lib/python3/dist-packages"


class Machine:
    def __init__(self, name: str) -> None:
        self.name = name
        self.directory = cache() / "machines" / name
        self.ssh_config = self.directory / "ssh_config"
        self.console = self.directory / "console"
        self._pid_file = self.directory / "pid"

    @property
    def pid(self) -> int | None:
        """QEMU's, if it still runs. After a crash the number in the file may be another process's."""
        with suppress(FileNotFoundError, ProcessLookupError):
            pid = int(self._pid_file.read_text())
            if os.fsencode(self._pid_file) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                return pid
        return None

    def create(self) -> None:
        self.destroy()
        self.directory.mkdir(parents=True)

    def boot(self, image: Image, **hardware) -> None:
        self.power_on(image, **hardware)
        self.await_login()

    def power_on(
        self,
        image: Image,
        *,
        cpus: int = 2,
        memory_mb: int = 6144,
        disks: Sequence[Path] = (),
        devices: Sequence[str] = (),
    ) -> None:
        """With the disks that it had, or else a copy of the image and blank spares."""
        root = self._disk("root", "-b", image.disk, "-F", "raw")
        spares = [self._disk(serial, "-o", f"size={size}") for serial, size in SPARE_DISKS.items()]
        port = _free_port()
        self._write_ssh_config(image, port)
        # A reboot after a panic fails the test that was running, where a halt would hang it.
        arguments = "panic=5"
        if cpus > 1:
            arguments, cpus = f"{arguments} {qemu.first_cpu_idle(cpus)}", cpus + 1
        command = [
            *qemu.command(image.kernel, root, self.console, cpus=cpus, memory_mb=memory_mb, arguments=arguments),
            *(option for path in (*spares, *disks) for option in qemu.disk(path, path.stem)),
            *("-netdev", _network(port), "-device", "virtio-net-pci,netdev=net,romfile="),
            *devices,
            *("-daemonize", "-pidfile", self._pid_file),
        ]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)

    def await_login(self) -> None:
        self._await_boot(other_than="")
        self.copy_in([Path(__file__).with_name("zip_bytecode.py")], f"{_PYTHON_PACKAGES}/")
        self.run(f"echo 'import zip_bytecode' >{_PYTHON_PACKAGES}/zip_bytecode.pth; python3 -c pass")

    def reboot(self) -> None:
        boot_id = self._boot_id()
        self.run("systemctl reboot", check=False)
        self._await_boot(other_than=boot_id)

    def pull_plug(self) -> None:
        if pid := self.pid:
            with suppress(ProcessLookupError), os.fdopen(os.pidfd_open(pid), "rb") as process:
                signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
                select.select([process], [], [])

    def wipe_system(self) -> None:
        self.pull_plug()
        (self.directory / "root.qcow2").unlink()

    def destroy(self) -> None:
        self.pull_plug()
        shutil.rmtree(self.directory, ignore_errors=True)

    def ssh_command(self, *options: str) -> list[str]:
        if self.pid is None:
            raise SetupError(f"The testbed VM {self.name} is not running. Run: python -m tests.testbed up {self.name}")
        return [find("ssh", "openssh-client"), "-F", str(self.ssh_config), *options]

    def run(self, script: str, *, check: bool = True) -> str:
        """Runs a shell script as root and returns what it printed."""
        command = [*self.ssh_command(), self.name, f"bash -e -o pipefail -c {shlex.quote(script)}"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if check and done.returncode != 0:
            raise SetupError(f"`{script}` failed on {self.name} ({done.returncode}):\n{done.stdout}{done.stderr}")
        return done.stdout

    def copy_in(self, sources: Sequence[str | Path], target: str, *options: str) -> None:
        transport = ["--rsh", shlex.join(self.ssh_command()), "--mkpath", "--whole-file"]
        subprocess.run([find("rsync"), "-rlpt", *transport, *options, *sources, f"{self.name}:{target}"], check=True)

    @contextmanager
    def forwarding(self, inward: Mapping[int, int] = {}, outward: Mapping[int, int] = {}) -> Iterator[None]:
        """Joins loopback ports over SSH. `inward` maps this machine's to the VM's, and `outward` the VM's to ours."""
        options = ["-o", "ControlPath=none", "-o", "ExitOnForwardFailure=yes"]
        for flag, ports in (("-L", inward), ("-R", outward)):
            options += [f"{flag}127.0.0.1:{near}:127.0.0.1:{far}" for near, far in ports.items()]
        command = [*self.ssh_command("-q", *options), self.name, "echo up; read line"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ssh:
            try:
                if not ssh.stdout.readline():
                    raise SetupError(f"SSH to {self.name} could not forward the ports {inward} and {outward}.")
                yield
            finally:
                ssh.terminate()

    def _disk(self, serial: str, *options: str | Path) -> Path:
        if not (path := self.directory / f"{serial}.qcow2").exists():
            subprocess.run([find("qemu-img"), "create", "-q", "-f", "qcow2", *options, path], check=True)
        return path

    def _write_ssh_config(self, image: Image, port: int) -> None:
        known_hosts = self.directory / "known_hosts"
        known_hosts.write_text(f"testbed {image.host_key.with_suffix('.pub').read_text()}")
        options = {
            "HostName": "127.0.0.1",
            "Port": port,
            "User": "root",
            "IdentityFile": image.login_key,
            "IdentitiesOnly": "yes",
            "HostKeyAlias": "testbed",
            "UserKnownHostsFile": known_hosts,
            "StrictHostKeyChecking": "yes",
            "BatchMode": "yes",
            "ConnectTimeout": 120,
            # Emulated, this is the fastest cipher by far, and a handshake costs a second.
            "Ciphers": "chacha20-poly1305@openssh.com",
            "ControlMaster": "auto",
            "ControlPath": self.directory / "%r",
            "ControlPersist": 600,
            "ServerAliveInterval": 30,
            "ServerAliveCountMax": 20,
        }
        lines = [f"Host {self.name}", *(f"  {name} {value}" for name, value in options.items())]
        self.ssh_config.write_text("\n".join(lines) + "\n")

    def _boot_id(self) -> str:
        command = [*self.ssh_command("-o", "ConnectTimeout=20"), self.name, "cat /proc/sys/kernel/random/boot_id"]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout

    def _await_boot(self, other_than: str) -> None:
        deadline = time.monotonic() + BOOT_TIMEOUT_S
        while self._boot_id() in ("", other_than):
            if time.monotonic() > deadline:
                raise SetupError(f"{self.name} did not answer SSH in {BOOT_TIMEOUT_S} s. See {self.console}.")
            time.sleep(2)
        self.run("systemctl is-system-running --wait", check=False)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _network(ssh_port: int) -> str:
    """restrict=on cuts the VM off from this machine and all beyond it, but for the two forwards."""
    script = Path(__file__).with_name("mirror.py")
    mirror = shlex.join([sys.executable, "-I", str(script), Settings().debian_mirror.rstrip("/")]).replace(",", ",,")
    forwards = f"hostfwd=tcp:127.0.0.1:{ssh_port}-:22,guestfwd=tcp:10.0.2.100:80-cmd:{mirror}"
    return f"user,id=net,restrict=on,ipv6=off,{forwards}"
