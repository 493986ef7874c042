"""A load shaped like training: many images, a group of rollouts on each, and tests between waits for a model."""

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from e2b import CommandExitException, Sandbox, Template

from ramet.cli.bench.service import Service
from ramet.cli.bench.session import PATIENCE_S, Scale, Session, first_command, run
from ramet.errors import RametError
from ramet.ids import new_id
from ramet.progress import step

ROLLOUTS = 8
TURNS = 3
MODEL_WAIT_S = 2
GROUPS_AT_ONCE = 2
DATA_MB = 32
LOOK_INTERVAL_S = 5

# The data makes each image distinct, and the tests read all of it. Only the last turn's answer passes.
_REPOSITORY = f"""mkdir /repo && cd /repo && head -c {DATA_MB}M /dev/urandom > data && cat > test_answer.py <<'END'
import unittest, answer
class Test(unittest.TestCase):
    def test_data(self):
        with open("data", "rb") as data:
            self.assertEqual(sum(map(len, iter(lambda: data.read(1 << 20), b""))), {DATA_MB} << 20)
    def test_answer(self):
        self.assertEqual(answer.VALUE, {TURNS})
END
chmod 777 /repo"""
_TEST = "cd /repo && python3 -B -m unittest"


def image_count(scale: Scale) -> int:
    return max(2, scale.crowd // ROLLOUTS)


def small_caches(scale: Scale) -> dict[str, object]:
    """Settings under which a host keeps a quarter of the images' own data at most, and few of their memory files."""
    return dict.fromkeys(("layer_cache_mb", "memory_cache_mb"), image_count(scale) * DATA_MB // 4)


def _build(session: Session, stack: ExitStack) -> str:
    name = new_id("ramet-bench-")
    # The name keeps a builder's cache from giving two images one layer.
    recipe = Template().from_template(session.template).run_cmd(f": {name}; {_REPOSITORY}", user="root")
    built = Template.build(recipe, name, cpu_count=1, memory_mb=512, request_timeout=PATIENCE_S)
    stack.callback(Sandbox.delete_snapshot, built.template_id, request_timeout=PATIENCE_S)
    return name


def _passes(sandbox: Sandbox) -> bool:
    try:
        run(sandbox, _TEST)
    except CommandExitException:
        return False
    return True


def _roll_out(session: Session, image: str) -> None:
    began = time.perf_counter()
    with session.create(image) as sandbox:
        first_command(sandbox)
        session.add("rollout_start_ms", time.perf_counter() - began)
        for turn in range(1, TURNS + 1):
            time.sleep(MODEL_WAIT_S)
            sandbox.files.write("/repo/answer.py", f"VALUE = {turn}\n", request_timeout=PATIENCE_S)
            if _passes(sandbox) != (turn == TURNS):
                raise RametError(f"The tests in sandbox {sandbox.sandbox_id} gave the wrong verdict.")


@contextmanager
def _noting_peaks(session: Session, service: Service) -> Iterator[None]:
    over, memory_mb, disk_mb = threading.Event(), -math.inf, -math.inf

    def look() -> None:
        nonlocal memory_mb, disk_mb
        while True:
            used = service.footprint()
            memory_mb = max(memory_mb, used.total_mb - kernel_mb)
            disk_mb = max(disk_mb, service.local_mb())
            if over.wait(LOOK_INTERVAL_S):
                return

    kernel_mb = service.footprint().kernel_mb  # Mostly the rest of the host's.
    with ThreadPoolExecutor(1) as thread:
        looking = thread.submit(look)
        try:
            yield
        finally:
            over.set()
    looking.result()
    session.add("training_memory_mib", memory_mb)
    session.add("training_disk_mib", disk_mb)
    session.add("training_store_mib", service.stored_mb())


def training(session: Session) -> None:
    with ExitStack() as stack:
        with step(f"Building {image_count(session.scale)} images"):
            images = [_build(session, stack) for _ in range(image_count(session.scale))]
        for _ in session.rounds("Rollouts", 1):
            if session.inside:
                stack.enter_context(_noting_peaks(session, session.inside.service))
            rollouts, began = [image for image in images for _ in range(ROLLOUTS)], time.perf_counter()
            with ThreadPoolExecutor(GROUPS_AT_ONCE * ROLLOUTS) as pool:
                list(pool.map(lambda image: _roll_out(session, image), rollouts))
            session.add("rollouts_per_h", len(rollouts) * 3600 / (time.perf_counter() - began))
