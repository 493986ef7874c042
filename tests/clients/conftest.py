"""Installs E2B's other clients, each as its lock file pins it, and starts the Ramet that they are run against."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ramet.config import Settings
from tests.installed import ON_HOST
from tests.resolver import preloaded
from tests.server import Authority, Services

HERE = Path(__file__).parent


def installed(name, files, command):
    """The directory in the cache where `command` has run beside `files`."""
    digest = hashlib.sha256(b"".join((HERE / file).read_bytes() for file in files)).hexdigest()[:16]
    final = Settings().cache / "test-clients" / f"{name}-{digest}"
    if not final.exists():
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=final.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            for file in files:
                shutil.copy(HERE / file, draft)
            subprocess.run(command, cwd=draft, check=True)
            if not final.exists():
                draft.rename(final)
    return final


@pytest.fixture(scope="session")
def old_python_sdk():
    pip = [sys.executable, "-m", "pip", "install", "-q", "--disable-pip-version-check", "--no-deps", "--target", "."]
    return installed(sys.implementation.cache_tag, ["requirements-2.0.txt"], [*pip, "-r", "requirements-2.0.txt"])


@pytest.fixture(scope="session")
def harnesses():
    """A Python that they run on, and the directory with their packages."""
    python, prefix = Path(sys.executable), Settings().cache / "test-python"
    if sys.version_info[:2] != (3, 12) and not (python := prefix / "bin/python").exists():
        if not shutil.which("micromamba"):
            pytest.skip("the harnesses need Python 3.12, or micromamba to install it")
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", "-qy", "--prefix", prefix, *channel, "python=3.12"], check=True)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "-q",
        "--no-deps",
        "--no-compile",
        "--target",
        ".",
    ]
    return python, installed("harnesses", ["requirements-harnesses.txt"], [*pip, "-r", "requirements-harnesses.txt"])


@pytest.fixture(scope="session")
def node_modules():
    version = shutil.which("npm") and subprocess.check_output(["node", "--print", "parseInt(process.versions.node)"])
    if int(version or 0) < 20:
        pytest.skip("the TypeScript SDK and the e2b CLI need Node.js 20 or later, with npm")
    npm = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    return installed("node", ["package.json", "package-lock.json"], npm) / "node_modules"


@pytest.fixture(scope="session")
def bare_environment(tmp_path_factory):
    """A client in it finds no settings of the user's, checks for no update, and resolves no name but loopback's."""
    if ON_HOST:
        pytest.skip("the clients need Ramets with settings of their own, and an onboarded host has one Ramet")
    home = tmp_path_factory.mktemp("client-home")
    return {"PATH": os.environ["PATH"], "HOME": str(home), "NO_UPDATE_NOTIFIER": "1", "FORCE_COLOR": "0"} | preloaded(
        home
    )


@pytest.fixture(scope="module")
def serve(bare_environment, base_image, tmp_path_factory):
    """Gives the environment of a client, with what `ramet env` prints. The agent, which is slow to start, is shared."""
    directory = tmp_path_factory.mktemp("clients")
    authority, services = Authority(directory), Services(directory)
    plane, link = services.plane, services.plane.settings

    def environment(*, tls):
        wanted = link | (authority.settings if tls else {})
        if plane.process is None or plane.settings != wanted:
            if plane.process:
                plane.stop()
            plane.settings, plane.port = wanted, 0
            plane.start()
        return bare_environment | authority.variables | plane.variables

    try:
        services.agent.start()
        yield environment
    finally:
        services.close()
        shutil.rmtree(directory)


@pytest.fixture
def by_domain(serve):
    return serve(tls=True)


@pytest.fixture
def by_urls(serve):
    return serve(tls=False)
