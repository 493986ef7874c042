"""Forks and snapshots: how long they take, what they store, and what a long line of them costs."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2b import Sandbox

from ramet.cli.bench import stock
from ramet.cli.bench.session import PATIENCE_S, Session, first_command, run
from ramet.progress import step

CHILDREN = 16
LARGE_MB = 2048
WRITTEN_MB = 16
_FILE_BLOCKS = 1024  # Of 64 KiB.
_READ = "dd if=file of=/dev/null bs=64k iflag=direct"


def _time_a_fork(session: Session, parent: Sandbox) -> float:
    with ThreadPoolExecutor(CHILDREN) as pool:
        began = time.perf_counter()
        with session.forked(parent, CHILDREN) as children:
            list(pool.map(first_command, children))
            return time.perf_counter() - began


def forks(session: Session) -> None:
    with session.parent() as parent, ExitStack() as stack:
        if own := session.inside:
            known = own.service.stored()
            # A sandbox of the snapshot keeps its memory file there for the baseline.
            stack.enter_context(session.create(stack.enter_context(session.snapshot(parent))))
            manifest = own.service.next_stored(known)
        for _ in session.rounds("Forks", session.scale.few):
            if own:
                session.add("bare_16_restores_ms", own.bare.run(own.bare.restore(manifest, CHILDREN)))
                session.settle()
            session.add_start("fork_16_ms", _time_a_fork(session, parent))


def against_the_stock_way(session: Session) -> None:
    """Each side has a new parent each time."""
    own = session.own
    resources = own.booted.resources.model_copy(update={"memory_mb": LARGE_MB})
    with step("Preparing for stock forks"):
        way = own.bare.run(stock.prepare(own.bare, own.booted.model_copy(update={"resources": resources})))
        session.create(memory_mb=LARGE_MB).kill()  # The template's boot at this size.
    for _ in session.rounds("Forks against the stock way", session.scale.few):
        session.add("stock_fork_16_ms", own.bare.run(way.fork(CHILDREN)))
        with session.parent(LARGE_MB) as parent:
            session.settle()
            session.add_start("fork_16_large_ms", _time_a_fork(session, parent))


def snapshot_sizes(session: Session) -> None:
    """Random bytes in a file are the worst case: they do not compress, and are both in memory and on the disk."""
    service = session.own.service
    for _ in session.rounds("Snapshot sizes", min(session.scale.few, 3)):
        with session.create() as sandbox, session.snapshot(sandbox):
            run(sandbox, f"head -c {WRITTEN_MB}M /dev/urandom > random")
            session.settle()
            before = service.stored_mb()
            with session.snapshot(sandbox):
                session.add("second_snapshot_mib", service.stored_mb() - before)


def _descend(session: Session, stack: ExitStack) -> tuple[str, str]:
    """Snapshots of the first and the last of a line of forks, each of which rewrites another part of one file."""
    depth = session.scale.crowd
    with step(f"Forking to a depth of {depth}") as show, ExitStack() as living:
        sandbox = living.enter_context(session.create())
        run(sandbox, f"dd if=/dev/urandom of=file bs=64k count={_FILE_BLOCKS} oflag=direct")
        for level in range(depth):
            show(f"{level + 1} of {depth}")
            (child,) = sandbox.fork(count=1, timeout=session.lifetime_s, request_timeout=PATIENCE_S)
            if isinstance(child, Exception):
                raise child
            living.close()
            sandbox = living.enter_context(child)
            at = level * _FILE_BLOCKS // depth
            run(sandbox, f"dd if=/dev/urandom of=file bs=64k count=1 seek={at} conv=notrunc oflag=direct")
            if level == 0:
                first = stack.enter_context(session.snapshot(sandbox))
        return first, stack.enter_context(session.snapshot(sandbox))


def depths(session: Session) -> None:
    with ExitStack() as stack:
        snapshots = dict(zip(("shallow", "deep"), _descend(session, stack), strict=True))
        for _ in session.rounds("Starts and reads at depth", max(1, session.scale.rounds // 3)):
            for name, snapshot in snapshots.items():
                began = time.perf_counter()
                with session.create(snapshot) as sandbox:
                    first_command(sandbox)
                    session.add(f"create_{name}_ms", time.perf_counter() - began)
                    run(sandbox, f"{_READ} count=1")  # An emulator would spend the time on translating `dd`.
                    began = time.perf_counter()
                    run(sandbox, _READ)
                    session.add(f"read_{name}_ms", time.perf_counter() - began)
                session.settle()
