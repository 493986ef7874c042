"""Admission under a cgroup's limit. Only a testbed VM's cgroups are the tests' to change."""

import re
import subprocess
from contextlib import suppress

import pytest
from e2b import Sandbox, SandboxException

from hostagent.engines.firecracker import cgroups
from tests.host.helpers import LIFETIME, sh
from tests.server import eventually

LIMIT_MB = 1024
VMS = cgroups.ROOT / cgroups.PARENT


@pytest.fixture
def limited(firecracker):
    def restart_under(limit):
        firecracker.stop()
        (VMS / "memory.max").write_text(limit)
        firecracker.start()

    restart_under(f"{LIMIT_MB}M")
    yield
    restart_under("max")


def oom_kills():
    return re.search(r"^oom_kill (\d+)", (VMS / "memory.events").read_text(), re.MULTILINE)[1]


@pytest.mark.timeout(1800)
def test_starts_are_refused_before_a_limit_kills_a_vm(limited):
    held, killed_before = [], oom_kills()
    with pytest.raises(SandboxException, match=r"no memory left: \d+ MiB are available"):
        for _ in range(8):  # Together they would take half as much again as the limit.
            held.append(Sandbox.create(**LIFETIME))
            sh(held[-1], "yes | head -c 192M >/dev/shm/held")
    assert len(held) >= 2
    assert [sh(sandbox, "stat -c %s /dev/shm/held").strip() for sandbox in held] == [str(192 << 20)] * len(held)
    assert oom_kills() == killed_before

    def create():
        with suppress(SandboxException):
            return Sandbox.create(**LIFETIME)

    for sandbox in held:
        sandbox.kill()
    assert sh(eventually(create), "echo again").strip() == "again"


def test_qemus_memory_is_that_of_the_unit_that_ramet_runs_in(firecracker):
    unit = ("systemd-run", "--quiet", "--scope", "--property=MemoryMax=600M", "--setenv=RAMET_ENGINE=qemu")
    said = subprocess.run([*unit, "/usr/local/bin/ramet", "doctor"], capture_output=True, text=True).stdout
    assert 300 < int(re.search(r"(\d+) MiB available", said)[1]) < 600
