"""Commands, files and ports: what the services add to the guest channel, and how much one core of theirs carries."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import httpx
from e2b import Sandbox

from ramet.cli.bench.session import PATIENCE_S, Session, first_command
from ramet.errors import RametError
from ramet.files import MIB

COMMANDS_A_ROUND = 10
FILE_MB = 64
# In memory, so that the guest's disk limits neither side.
_PATH = "/dev/shm/bench"
_PORT = 8123
_LEAST_CPU_S = 0.001


def _time(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@contextmanager
def _per_core(session: Session, subject: str, unit: str, amount: float) -> Iterator[None]:
    """How much of this is carried in a second of CPU time: all the services', and the agent's own process's."""
    if session.inside is None:
        yield
        return
    service = session.inside.service
    clocks = {"cpu": service.cpu_s} | ({"agent": service.undivided_cpu_s} if service.is_apart else {})
    before = {name: clock() for name, clock in clocks.items()}
    yield
    for name, clock in clocks.items():
        # Where workers carry it all, the agent may not have run once.
        session.add(f"{subject}_{name}_{unit}", amount / max(clock() - before[name], _LEAST_CPU_S))


def commands(session: Session) -> None:
    with session.create() as sandbox, ExitStack() as stack:
        own = session.inside
        channel = stack.enter_context(own.bare.channel(own.booted)) if own else None
        first_command(sandbox)
        for _ in session.rounds("Commands", session.scale.half):
            before = own.service.cpu_s() if own else 0
            with _per_core(session, "commands", "per_s", COMMANDS_A_ROUND):
                for _ in range(COMMANDS_A_ROUND):
                    session.add("command_ms", _time(lambda: first_command(sandbox)))
            if own and channel:
                session.add("command_cpu_ms", (own.service.cpu_s() - before) / COMMANDS_A_ROUND)
                for _ in range(COMMANDS_A_ROUND):
                    session.add("bare_command_ms", own.bare.run(channel.command()))


def _download(sandbox: Sandbox) -> None:
    if sum(map(len, sandbox.files.read(_PATH, format="stream", request_timeout=PATIENCE_S))) != FILE_MB * MIB:
        raise RametError("A download was cut short.")


def _through_a_port(session: Session, sandbox: Sandbox) -> None:
    """The SDK has no call for this."""
    server = f"exec python3 -u -m http.server {_PORT} --directory {_PATH.rpartition('/')[0]}"
    next(iter(sandbox.commands.run(server, background=True, timeout=0)))
    url = f"{os.environ['E2B_SANDBOX_URL']}/{_PATH.rpartition('/')[2]}"
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(_PORT)}
    with httpx.Client(headers=headers, trust_env=False, timeout=PATIENCE_S) as client:
        for _ in session.rounds("Downloads from a port", session.scale.few):
            with _per_core(session, "port", "mib_per_s", FILE_MB):
                session.add("port_mib_per_s", FILE_MB / _time(lambda: client.get(url).raise_for_status()))


def files(session: Session) -> None:
    data = os.urandom(FILE_MB * MIB)
    with session.create() as sandbox, ExitStack() as stack:
        own = session.inside
        channel = stack.enter_context(own.bare.channel(own.booted)) if own else None

        def upload() -> None:
            sandbox.files.write(_PATH, data, request_timeout=PATIENCE_S)

        # The first time, the host has to find memory for the guest.
        upload()
        if own and channel:
            own.bare.run(channel.upload(_PATH, data))
        for _ in session.rounds("Uploads and downloads", max(1, session.scale.rounds // 3)):
            with _per_core(session, "upload", "mib_per_s", FILE_MB):
                session.add("upload_mib_per_s", FILE_MB / _time(upload))
            with _per_core(session, "download", "mib_per_s", FILE_MB):
                session.add("download_mib_per_s", FILE_MB / _time(lambda: _download(sandbox)))
            if own and channel:
                session.add("bare_upload_mib_per_s", FILE_MB / own.bare.run(channel.upload(_PATH, data)))
                session.add("bare_download_mib_per_s", FILE_MB / own.bare.run(channel.download(_PATH)))
        if own:
            _through_a_port(session, sandbox)
