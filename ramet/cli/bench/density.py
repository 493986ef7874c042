"""What idle sandboxes cost their host."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack

import httpx
from e2b import Sandbox

from ramet.cli.bench.baseline import STATE_COMMAND
from ramet.cli.bench.session import PATIENCE_S, Session, first_command, run
from ramet.errors import RametError
from ramet.progress import step

EACH_SNAPSHOT = 4
LEVELS = 10
IDLE_WINDOW_S = 10
FREED_MB = 1024
RETURN_WAIT_S = 10
_HOLD = f"exec python3 -c 'held = b\"x\" * ({FREED_MB} << 20); print(flush=True); input()'"

Family = Callable[[Session, ExitStack, Sandbox], list[Sandbox]]
"""Makes `crowd` sandboxes that descend from a parent, and leaves their ends to the stack."""


def _fork(session: Session, stack: ExitStack, parent: Sandbox, count: int) -> list[Sandbox]:
    """By HTTP, since the SDK would need a capture for every 20."""
    answer = httpx.post(
        f"{os.environ['E2B_API_URL']}/sandboxes/{parent.sandbox_id}/fork",
        json={"count": count, "timeout": session.lifetime_s},
        headers={"X-API-Key": os.environ["E2B_API_KEY"]},
        trust_env=False,
        timeout=PATIENCE_S,
    )
    names = [result["sandbox"]["sandboxID"] for result in answer.raise_for_status().json() if result.get("sandbox")]
    children = [stack.enter_context(Sandbox.connect(name, timeout=session.lifetime_s)) for name in names]
    if len(children) < count:
        cause = next(result["error"]["message"] for result in answer.json() if result.get("error"))
        raise RametError(f"The host took {len(children)} of {count} sandboxes. Lower --crowd. {cause}")
    return children


def _one_fork(session: Session, stack: ExitStack, parent: Sandbox) -> list[Sandbox]:
    return _fork(session, stack, parent, session.scale.crowd)


def _many_snapshots(session: Session, stack: ExitStack, parent: Sandbox) -> list[Sandbox]:
    """Each is of a sandbox of its own."""
    made: list[Sandbox] = []
    while (left := session.scale.crowd - len(made)) > 0:
        with session.parent() as source:
            snapshot = stack.enter_context(session.snapshot(source))
        made += [stack.enter_context(session.create(snapshot)) for _ in range(min(left, EACH_SNAPSHOT))]
    return made


def _tree(session: Session, stack: ExitStack, parent: Sandbox) -> list[Sandbox]:
    made: list[Sandbox] = []
    each_level = -(-session.scale.crowd // LEVELS)
    while (left := session.scale.crowd - len(made)) > 0:
        made += _fork(session, stack, parent, min(left, each_level))
        run(parent := made[-1], STATE_COMMAND)
    return made


def _agent_at_rest(session: Session, agent_mb: float) -> None:
    service = session.own.service
    session.add("agent_each_kib", max(0, service.agent_mb() - agent_mb) * 1024 / session.scale.crowd)
    for _ in range(min(session.scale.few, 3)):
        before = service.agent_cpu_s()
        time.sleep(IDLE_WINDOW_S)
        session.add("agent_idle_percent", 100 * (service.agent_cpu_s() - before) / IDLE_WINDOW_S)


def _weigh(session: Session, name: str, family: Family) -> None:
    service, crowd = session.own.service, session.scale.crowd
    with session.parent() as parent, ExitStack() as stack:
        session.settle()
        before, agent_mb = service.footprint(), service.agent_mb()
        sandboxes = family(session, stack, parent)
        if family is _one_fork:
            session.settle(crowd)
            session.add("idle_child_mib", (service.footprint() - before).total_mb / crowd)
        for sandbox in sandboxes:
            first_command(sandbox)
        session.settle(crowd)
        added = service.footprint() - before
        session.add(f"{name}_mib", added.total_mb / crowd)
        for part, size_mb in vars(added).items():
            session.add(f"{name}_{part.removesuffix('_mb')}_mib", size_mb / crowd)
        if family is _one_fork:
            _agent_at_rest(session, agent_mb)


def memory(session: Session) -> None:
    families: dict[str, Family] = {"forks": _one_fork, "snapshots": _many_snapshots, "tree": _tree}
    for name, family in families.items():
        with step(f"Memory of {session.scale.crowd} sandboxes: {name}"):
            _weigh(session, name, family)


def balloon(session: Session) -> None:
    service = session.own.service
    if session.own.bare.engine.identity.name != "firecracker":
        session.results.unmeasured["balloon"] = "QEMU's guests have no balloon."
        return
    with session.create(memory_mb=2 * FREED_MB) as sandbox:
        for _ in session.rounds("Freed memory", min(session.scale.few, 3)):
            before = service.footprint().private_mb
            holder = sandbox.commands.run(_HOLD, background=True, stdin=True, timeout=0)
            next(iter(holder))
            peak = service.footprint().private_mb
            holder.send_stdin("\n")
            holder.wait()
            time.sleep(RETURN_WAIT_S)
            session.add("returned_percent", 100 * (peak - service.footprint().private_mb) / (peak - before))
