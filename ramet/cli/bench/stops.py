"""How long a fork stops its parent, as seen from inside the parent."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from e2b import Sandbox

from ramet.cli.bench.session import PATIENCE_S, Session
from ramet.files import MIB

DIRTY_MB = 16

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
# Past the guest's cache, so that it dirties no more memory. It yields the CPU to the witness, whose gap is the measure.
_WRITER = """
import mmap, os
os.nice(19)
file, block = os.open("written", os.O_WRONLY | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, 1 << 18)
block.write(os.urandom(len(block)))
print(0, flush=True)
while True:
    for at in range(256):
        os.pwrite(file, block, at * len(block))
"""


class _Witness:
    def __init__(self, session: Session, sandbox: Sandbox) -> None:
        self._session, self._sandbox = session, sandbox
        sandbox.files.write("witness.py", _WITNESS)
        sandbox.files.write("writer.py", _WRITER)
        self._process = sandbox.commands.run("exec python3 witness.py", background=True, stdin=True, timeout=0)
        self._output = iter(self._process)
        self.measure()  # Python's own start-up is dirty memory too, once.

    def _tell(self) -> float:
        self._process.send_stdin(".")
        line = ""
        while not line.endswith("\n"):
            line += next(self._output)[0] or ""
        return float(line)

    @contextmanager
    def writing(self) -> Iterator[None]:
        writer = self._sandbox.commands.run("exec python3 writer.py", background=True, timeout=PATIENCE_S)
        next(iter(writer))
        time.sleep(0.5)
        yield
        writer.kill()

    def measure(self) -> float:
        self._tell()
        with self._session.forked(self._sandbox, 1):
            return self._tell()


def _time_a_copy() -> float:
    """From memory to memory, both already faulted in."""
    source, target = bytearray(b"s") * (DIRTY_MB * MIB), bytearray(b"t") * (DIRTY_MB * MIB)
    began = time.perf_counter()
    memoryview(target)[:] = source
    return time.perf_counter() - began


def stops(session: Session) -> None:
    own = session.inside
    with ExitStack() as stack:
        idle, busy = (_Witness(session, stack.enter_context(session.create())) for _ in range(2))
        large = _Witness(session, stack.enter_context(session.create(memory_mb=4096))) if own else None
        for _ in session.rounds("Parents' stops", session.scale.half):
            session.add("stop_512m_ms", idle.measure())
            if own and large:
                session.settle()
                session.add("stop_4g_ms", large.measure())
                session.settle()
                session.add("bare_copy_ms", copy_s := _time_a_copy())
                session.add("bare_device_save_ms", save_s := own.bare.run(own.bare.device_save(own.booted)))
                session.add("stop_allowed_ms", 2 * copy_s + save_s)
        for _ in session.rounds("Stops of parents that write", session.scale.half):
            with busy.writing():
                session.add("stop_writing_ms", busy.measure())
