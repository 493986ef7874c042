"""The Ramet that the playbook installed on the machine where the tests run, which must be a testbed VM."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil

from ramet.config import Settings
from tests.server import Server, is_alive

ON_HOST = bool(os.environ.get("RAMET_TEST_ON_HOST"))
UNIT = "ramet-hostagent"


def system(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class InstalledRamet(Server):
    """Stands for the host agent, and knows the control plane's address."""

    def __init__(self):
        self.configured = Settings()
        self.home = self.configured.home
        self._cursor = system("journalctl", "--lines=0", "--show-cursor").split()[-1]
        self._learn_address()

    def cli(self, *arguments):
        """As an operator's would, the command finds its own settings."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAMET_")}
        return subprocess.run(["/usr/local/bin/ramet", *arguments], env=environment, capture_output=True, text=True)

    @property
    def process(self):
        return psutil.Process(int(system("systemctl", "show", "--value", "--property=MainPID", UNIT)))

    def start(self):
        system("systemctl", "start", UNIT)
        return self

    def stop(self, how=signal.SIGTERM):
        if how == signal.SIGKILL:
            self.process.kill()
        system("systemctl", "stop", UNIT)  # After a kill, so that systemd does not start it again yet.

    def output(self):
        return system("journalctl", "--unit=ramet-*", "--output=cat", f"--after-cursor={self._cursor}")

    def close(self):
        log = self.output()
        print(log)
        assert "Traceback" not in log

    def vms(self):
        """Spare jails too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += (
                    [process] if process.name().startswith(("firecracker", "qemu-system")) and is_alive(process) else []
                )
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def jail_of(self, process):
        return self.home / f"host/engine/jails/firecracker/vm-{process.uids().real}"
