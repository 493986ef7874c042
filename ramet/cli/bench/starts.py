"""Creates, pauses and resumes. Each of Ramet's samples is taken next to one of its baseline."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from e2b import Sandbox

from hostagent.snapshots.manifest import Manifest
from ramet.cli.bench.session import PATIENCE_S, Session, first_command


def creates(session: Session) -> None:
    for _ in session.rounds("Creates", session.scale.rounds):
        if own := session.inside:
            if own.bare.engine.prepares:
                session.add("bare_load_ms", own.bare.run(own.bare.load(own.booted)))
                session.settle()
            session.add("bare_restore_ahead_ms", own.bare.run(own.bare.restore_started_ahead(own.booted)))
            session.settle()
        session.add_start("create_ms", session.time_a_create())


def creates_with_empty_pool(session: Session) -> None:
    own = session.own
    for _ in session.rounds("Creates with an empty pool", session.scale.rounds):
        session.add("bare_restore_ms", own.bare.run(own.bare.restore(own.booted, 1)))
        session.settle()
        session.add_start("create_empty_pool_ms", session.time_a_create())


def cold_boots(session: Session) -> None:
    own = session.own
    for _ in session.rounds("Cold boots", session.scale.few):
        session.add("cold_boot_ms", own.bare.run(own.bare.cold_boot(own.booted)))


@contextmanager
def _paused(session: Session) -> Iterator[tuple[Sandbox, Manifest | None]]:
    """One that has run one command, and in a Ramet of our own its pause."""
    own = session.inside
    with session.create() as sandbox:
        first_command(sandbox)
        session.settle()
        known = own.service.stored() if own else {}
        began = time.perf_counter()
        sandbox.pause(request_timeout=PATIENCE_S)
        session.add("pause_ms", time.perf_counter() - began)
        session.settle()
        yield sandbox, own.service.next_stored(known) if own else None


def pauses(session: Session) -> None:
    """Each side restores a pause of its own. Whichever went second would find the page cache filled by the first."""
    for _round in session.rounds("Pauses and resumes", session.scale.half):
        if own := session.inside:
            with _paused(session) as (_, pause):
                assert pause is not None
                session.add("bare_resume_ms", own.bare.run(own.bare.restore(pause, 1)))
        with _paused(session) as (sandbox, _):
            began = time.perf_counter()
            first_command(sandbox.connect(timeout=session.lifetime_s, request_timeout=PATIENCE_S))
            session.add_start("resume_ms", time.perf_counter() - began)
