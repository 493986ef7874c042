"""Runs guestd as an ordinary program: the binary that ships, and one built with the sanitizers."""

import asyncio
import getpass
import socket
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from hostagent.guest.client import Command, Exit, Guest
from hostagent.guest.kernel import guestd_path

SOURCES = sorted(Path(__file__).parents[2].glob("images/guestd/*.c"))


@pytest.fixture(scope="session", params=["shipped", "sanitized"])
def binary(request, tmp_path_factory):
    if request.param == "shipped":
        return guestd_path()
    built = tmp_path_factory.mktemp("guestd") / "guestd"
    flags = ["-std=gnu11", "-g", "-O1", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined"]
    # Not position-independent, since older sanitizers crash under the address randomisation of newer kernels.
    subprocess.run(["gcc", *flags, "-fno-sanitize-recover=all", "-no-pie", "-o", built, *SOURCES], check=True)
    return built


class Daemon:
    user = getpass.getuser()

    def __init__(self, path):
        self.path = path

    async def dial(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(self.path)
        return connection

    @asynccontextmanager
    async def session(self, dial=None):
        guest = Guest()
        try:
            await guest.link.connect(dial or self.dial, maybe_torn=True)
            yield guest
        finally:
            guest.link.close()
            await asyncio.sleep(0)

    def command(self, script, **options):
        return Command(["/bin/bash", "-c", script], self.user, {"PATH": "/usr/bin:/bin"}, **{"cwd": "/"} | options)

    @staticmethod
    async def finish(stream):
        output = {1: b"", 2: b""}
        with stream:
            while data := await stream.read():
                output[data[0]] += data[1]
            return output[1], output[2], Exit.decode(await stream.result())


@pytest.fixture
def daemon(binary):
    """Fails the test if guestd crashed, or if a sanitizer saw a bad access, undefined behaviour or a leak."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        path = Path(directory, "socket")
        # A shell's background job ignores SIGINT, and would pass that on to every command. Init ignores nothing.
        command = ["env", "--default-signal", binary, "--listen", path]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            while process.poll() is None and socket.socket(socket.AF_UNIX).connect_ex(str(path)):
                time.sleep(0.01)
            try:
                yield Daemon(str(path))
            finally:
                process.terminate()
        log.seek(0)
        assert (log.read().decode(), process.returncode) == ("", 0)


@pytest.fixture
async def guest(daemon):
    async with daemon.session() as guest:
        yield guest
