"""One service under measurement, and how much of it to measure."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from e2b import Sandbox

from hostagent.snapshots.manifest import Manifest
from ramet.cli.bench.baseline import FIRST_COMMAND, STATE_COMMAND, Baseline
from ramet.cli.bench.report import Results
from ramet.cli.bench.service import QUIET_WINDOW_S, Service
from ramet.errors import RametError
from ramet.progress import step
from ramet.tasks import LONGEST_WAIT_S

# Generous enough for a host that is itself emulated.
LIFETIME_S = 24 * 3600
PATIENCE_S = 1800
# Another service may allow no more, and may charge for what a benchmark that was killed leaves behind.
LIFETIME_ELSEWHERE_S = 3600


def run(sandbox: Sandbox, command: str) -> str:
    return sandbox.commands.run(command, timeout=PATIENCE_S, request_timeout=PATIENCE_S).stdout


def first_command(sandbox: Sandbox) -> None:
    if run(sandbox, FIRST_COMMAND) != "ok\n":
        raise RametError(f"Sandbox {sandbox.sandbox_id} gave a wrong answer.")


@dataclass(frozen=True)
class Scale:
    rounds: int
    crowd: int
    """How many sandboxes are many."""

    @property
    def half(self) -> int:
        return max(1, self.rounds // 2)

    @property
    def few(self) -> int:
        return max(1, self.rounds // 6)

    @property
    def tenth(self) -> int:
        return max(1, self.crowd // 10)


@dataclass(frozen=True)
class Inside:
    """What only the benchmark's own Ramet offers."""

    service: Service
    bare: Baseline
    booted: Manifest
    """The snapshot that a create restores."""


class Session:
    def __init__(self, results: Results, scale: Scale, inside: Inside | None, template: str = "base") -> None:
        self.results, self.scale, self.inside, self.template = results, scale, inside, template
        self.add = results.add
        self.lifetime_s = LIFETIME_S if inside else LIFETIME_ELSEWHERE_S

    @property
    def own(self) -> Inside:
        assert self.inside is not None
        return self.inside

    def settle(self, idle_vms: int = 0) -> None:
        if self.inside:
            self.inside.service.settle(idle_vms)
        else:
            time.sleep(QUIET_WINDOW_S)

    def rounds(self, title: str, count: int) -> Iterator[None]:
        """Also notes how the operations in them spent their time."""
        before = self.inside.service.phases() if self.inside else None
        with step(title) as show:
            for number in range(count):
                show(f"{number + 1} of {count}")
                self.settle()
                yield
        if before is not None:
            self.results.phases[title] = self.own.service.phases().since(before)

    def add_start(self, measure: str, seconds: float) -> None:
        """Ramet puts off refilling its pools for as long as a start took, which no baseline may be made to pay for."""
        self.add(measure, seconds)
        time.sleep(min(seconds, LONGEST_WAIT_S))

    def create(self, template: str | None = None, memory_mb: int | None = None) -> Sandbox:
        source = template or self.template
        return Sandbox.create(source, timeout=self.lifetime_s, memory_mb=memory_mb, request_timeout=PATIENCE_S)

    def time_a_create(self, template: str | None = None) -> float:
        began = time.perf_counter()
        with self.create(template) as sandbox:
            first_command(sandbox)
            return time.perf_counter() - began

    @contextmanager
    def parent(self, memory_mb: int | None = None) -> Iterator[Sandbox]:
        with self.create(memory_mb=memory_mb) as parent:
            run(parent, STATE_COMMAND)
            yield parent

    @contextmanager
    def forked(self, parent: Sandbox, count: int) -> Iterator[list[Sandbox]]:
        with ExitStack() as stack:
            results = parent.fork(count=count, timeout=self.lifetime_s, request_timeout=PATIENCE_S)
            children = [stack.enter_context(child) for child in results if isinstance(child, Sandbox)]
            if len(children) < count:
                raise RametError(f"A fork failed: {next(error for error in results if isinstance(error, Exception))}")
            yield children

    @contextmanager
    def snapshot(self, sandbox: Sandbox) -> Iterator[str]:
        name = sandbox.create_snapshot(request_timeout=PATIENCE_S).snapshot_id
        try:
            yield name
        finally:
            Sandbox.delete_snapshot(name, request_timeout=PATIENCE_S)
