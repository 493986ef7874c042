import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from e2b import Sandbox

from tests.e2e.conftest import point_sdk_at
from tests.e2e.helpers import fork, out
from tests.server import Server, free_port

CHECKOUT = Path(__file__).parents[2]
NOBODY = 65534


def test_env_leaves_no_address_at_its_default(ramet):
    assert {name: ramet.variables[name] for name in ("E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "E2B_DOMAIN")} == {
        "E2B_SANDBOX_URL": f"http://127.0.0.1:{ramet.port}",
        "E2B_VOLUME_API_URL": f"http://127.0.0.1:{ramet.port}",
        "E2B_DOMAIN": f"localhost:{ramet.port}",
    }
    assert Sandbox.create().get_host(80).endswith(f".localhost:{ramet.port}")
    assert (ramet.home / "api-key").stat().st_mode & 0o077 == 0


def test_up_refuses_a_home_or_a_port_that_is_taken(ramet, tmp_path):
    second = ramet.cli("up", "--port", "0")
    assert (second.returncode, "Another Ramet is using" in second.stderr) == (1, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        third = Server(tmp_path).cli("up", "--port", str(taken.getsockname()[1]))
    assert (third.returncode, "Address already in use" in third.stderr) == (1, True)


def test_a_bad_or_misspelt_setting_is_named(tmp_path):
    done = Server(tmp_path, accel="fast", warm_pol=1).cli("env")
    assert (done.returncode, "RAMET_ACCEL=fast" in done.stderr, "RAMET_WARM_POL is not" in done.stderr) == (
        1,
        True,
        True,
    )


def test_a_mirror_that_does_not_answer_is_named_and_leaves_nothing(tmp_path):
    done = Server(tmp_path, cache=tmp_path / "cache", debian_mirror=f"file:{tmp_path}/absent").cli("prepare")
    assert (done.returncode, "RAMET_DEBIAN_MIRROR" in done.stderr) == (1, True)
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["build.lock"]


def test_doctor_says_what_is_there_and_how_to_get_what_is_not(base_image, tmp_path):
    healthy = Server(tmp_path, accel="tcg").cli("doctor")
    assert (healthy.returncode, "emulation (RAMET_ACCEL=tcg)" in healthy.stdout) == (0, True), healthy
    lacking = Server(tmp_path, ["env", f"PATH={tmp_path}", sys.executable, "-m", "ramet"], accel="tcg").cli("doctor")
    assert (lacking.returncode, "sudo apt-get install qemu-system-x86 qemu-utils" in lacking.stdout) == (1, True)


def test_doctor_examines_the_parts_that_are_configured(tmp_path):
    parts = {"engine": "firecracker", "disks": "overlaybd", "uplink": "none", "overlaybd_port": free_port()}
    done = Server(tmp_path, accel="tcg", images=tmp_path / "absent", layers_port=free_port(), **parts).cli("doctor")
    missing = [line for line in done.stdout.splitlines() if line.startswith("missing")]
    assert (done.returncode, [line.split()[1] for line in missing]) == (1, ["Base", "Firecracker", "overlaybd"])
    assert "RAMET_IMAGES" in missing[0] and "overlaybd-tcmu" in missing[2]
    assert "qemu" not in done.stdout.lower()


@pytest.fixture
def elsewhere(base_image):
    """A directory outside the checkout that any user may enter, with the built template in its cache."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copytree(base_image.directory, directory / "cache" / base_image.directory.name)
        yield directory


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_ramet_serves_without_root(elsewhere, monkeypatch, source):
    def run(*command):
        subprocess.run(command, check=True, cwd="/")

    if source == "wheel":
        copy = shutil.copytree(CHECKOUT, elsewhere / "source", ignore=shutil.ignore_patterns(".*", "_assets", "dist"))
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", elsewhere, copy)
        shutil.rmtree(copy)
        (package,) = elsewhere.glob("ramet-*.whl")
    else:
        package = f"git+file://{CHECKOUT}"
    # The system's Python, since ours may live where another user cannot read it.
    run("/usr/bin/python3", "-m", "venv", elsewhere / "venv")
    run(elsewhere / "venv/bin/pip", "install", "-q", "--no-compile", "-c", CHECKOUT / "requirements.lock", package)
    program = [elsewhere / "venv/bin/ramet"]
    if os.geteuid() == 0:
        run("chown", "-R", f"{NOBODY}:{NOBODY}", elsewhere)
        program = [
            "setpriv",
            f"--reuid={NOBODY}",
            f"--regid={NOBODY}",
            "--clear-groups",
            "env",
            "PATH=/usr/bin",
            *program,
        ]
    server = Server(elsewhere, program, cache=elsewhere / "cache")
    try:
        point_sdk_at(server.start(), monkeypatch)
        parent = Sandbox.create()
        parent.files.write("mark", "installed")
        parent.pause()
        assert out(fork(parent.connect())[0], "cat mark") == "installed"
        assert 0 not in {vm.uids().effective for vm in server.vms()}
        assert server.stop() == 0
    finally:
        server.close()
