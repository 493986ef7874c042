"""What is measured of Ramet, all of it through the official SDK. Times are in seconds."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from e2b import Sandbox

from ramet.cli.bench.baseline import FIRST_COMMAND
from ramet.cli.bench.service import Service
from ramet.errors import RametError

CHILDREN = 16
DIRTY_MB = 16
# Generous enough for a host that is itself emulated.
LIFETIME_S = 24 * 3600
PATIENCE_S = 1800

# Rewrites its buffer when told to, then watches the clock until told again, and prints the longest gap that it saw.
_WITNESS = f"""
import os, select, sys, time
buffer = bytearray({DIRTY_MB} << 20)
while os.read(0, 1):
    page = os.urandom(4096)
    for at in range(0, len(buffer), 4096):
        buffer[at:at + 4096] = page
    print(0, flush=True)
    longest, last, told = 0, time.time(), False
    while not told:
        told = select.select([0], [], [], 0.001)[0]
        now = time.time()
        longest, last = max(longest, now - last), now
    os.read(0, 1)
    print(longest, flush=True)
"""


def new_sandbox(template: str | None = None, memory_mb: int | None = None) -> Sandbox:
    return Sandbox.create(template, timeout=LIFETIME_S, memory_mb=memory_mb, request_timeout=PATIENCE_S)


def new_parent() -> Sandbox:
    parent = new_sandbox()
    parent.commands.run("head -c 4M /dev/urandom > state", timeout=PATIENCE_S)
    return parent


def _first_command(sandbox: Sandbox) -> None:
    if sandbox.commands.run(FIRST_COMMAND, timeout=PATIENCE_S).stdout != "ok\n":
        raise RametError(f"Sandbox {sandbox.sandbox_id} gave a wrong answer.")


@contextmanager
def _forked(parent: Sandbox, count: int) -> Iterator[list[Sandbox]]:
    with ExitStack() as stack:
        results = parent.fork(count=count, timeout=LIFETIME_S)
        children = [stack.enter_context(child) for child in results if isinstance(child, Sandbox)]
        if len(children) < count:
            raise RametError(f"A fork failed: {next(error for error in results if isinstance(error, Exception))}")
        yield children


def create() -> float:
    began = time.perf_counter()
    with new_sandbox() as sandbox:
        _first_command(sandbox)
        return time.perf_counter() - began


def pause_and_resume(service: Service) -> tuple[float, float]:
    """Of a sandbox that has run one command. The resume is timed to its first command's result."""
    with new_sandbox() as sandbox:
        _first_command(sandbox)
        service.settle()
        began = time.perf_counter()
        sandbox.pause()
        pause_s = time.perf_counter() - began
        service.settle()
        began = time.perf_counter()
        _first_command(sandbox.connect(timeout=LIFETIME_S))
        return pause_s, time.perf_counter() - began


def fork(parent: Sandbox) -> float:
    with ThreadPoolExecutor(CHILDREN) as pool:
        began = time.perf_counter()
        with _forked(parent, CHILDREN) as children:
            list(pool.map(_first_command, children))
            return time.perf_counter() - began


class StopWitness:
    """Measures how long a fork stops its parent, from inside the parent."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        sandbox.files.write("witness.py", _WITNESS)
        self._process = sandbox.commands.run("exec python3 witness.py", background=True, stdin=True, timeout=0)
        self._output = iter(self._process)
        self.measure()  # Python's own start-up is dirty memory too, once.

    def _tell(self) -> float:
        self._process.send_stdin(".")
        line = ""
        while not line.endswith("\n"):
            line += next(self._output)[0] or ""
        return float(line)

    def measure(self) -> float:
        self._tell()
        with _forked(self._sandbox, 1):
            return self._tell()


def second_snapshot_mb(service: Service) -> float:
    """Random bytes in a file are the worst case: they do not compress, and are both in memory and on the disk."""
    with new_sandbox() as sandbox:
        snapshots = [sandbox.create_snapshot()]
        sandbox.commands.run(f"head -c {DIRTY_MB}M /dev/urandom > random", timeout=PATIENCE_S)
        service.settle()
        before = service.stored_mb()
        snapshots.append(sandbox.create_snapshot())
        added = service.stored_mb() - before
    for snapshot in snapshots:
        Sandbox.delete_snapshot(snapshot.snapshot_id, request_timeout=PATIENCE_S)
    return added


def child_memory_mb(service: Service, parent: Sandbox) -> tuple[float, float]:
    """For a child that has been idle since its fork, and for one that has run a shell command since."""
    service.settle()
    before = service.pss_mb()
    with _forked(parent, CHILDREN) as children:
        time.sleep(5)
        service.settle(CHILDREN)
        idle = service.pss_mb()
        for child in children:
            _first_command(child)
        service.settle(CHILDREN)
        return (idle - before) / CHILDREN, (service.pss_mb() - before) / CHILDREN
