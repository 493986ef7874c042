"""What ten times the sandboxes, the files or the output cost."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from e2b import Sandbox
from e2b.sandbox.filesystem.filesystem import WriteEntry

from ramet.cli.bench.session import PATIENCE_S, Session, first_command, run
from ramet.errors import RametError
from ramet.files import MIB

FILES = 100
OUTPUT_MB = 2
STARTS_AT_ONCE = 5
# Python's allocator takes memory in pieces of this size, so less cannot be seen, and nothing can be divided by it.
LEAST_GROWTH_MB = 1
_SIZES = {"1x": 1, "10x": 10}


@contextmanager
def _measuring(session: Session, name: str) -> Iterator[None]:
    service = session.inside.service if session.inside else None
    before_mb, began = service.reset_peak_mb() if service else 0, time.perf_counter()
    yield
    session.add(f"{name}_ms", time.perf_counter() - began)
    if service:
        session.add(f"{name}_mib", max(LEAST_GROWTH_MB, service.peak_mb() - before_mb))


def _start_many(session: Session, snapshot: str, size: str) -> None:
    with ExitStack() as living:

        def start(_: int) -> None:
            first_command(living.enter_context(session.create(snapshot)))

        with _measuring(session, f"sandboxes_{size}"), ThreadPoolExecutor(STARTS_AT_ONCE) as pool:
            list(pool.map(start, range(session.scale.tenth * _SIZES[size])))


def _write_many(session: Session, sandbox: Sandbox, size: str) -> None:
    entries = [WriteEntry(path=f"many/{number}", data="x" * 1024) for number in range(FILES * _SIZES[size])]
    with _measuring(session, f"files_{size}"):
        sandbox.files.write_files(entries, request_timeout=PATIENCE_S)
        listed = sandbox.files.list("many", request_timeout=PATIENCE_S)
    if len(listed) != len(entries):
        raise RametError(f"{len(entries)} files were written, and {len(listed)} are listed.")
    run(sandbox, "rm -r many")


def _print_much(session: Session, sandbox: Sandbox, size: str) -> None:
    length = OUTPUT_MB * MIB * _SIZES[size]
    with _measuring(session, f"output_{size}"):
        if len(run(sandbox, f"yes | head -c {length}")) != length:
            raise RametError("A command's output was cut short.")


def growth(session: Session) -> None:
    # From a snapshot, since a warm pool would give the smaller number a head start.
    with session.parent() as sandbox, session.snapshot(sandbox) as snapshot:
        session.time_a_create(snapshot)
        for _ in session.rounds("Ten times the files and the output", session.scale.few):
            for size in _SIZES:
                _write_many(session, sandbox, size)
                _print_much(session, sandbox, size)
        for _ in session.rounds("Ten times the sandboxes", 1):
            for size in _SIZES:
                _start_many(session, snapshot, size)
                session.settle()
