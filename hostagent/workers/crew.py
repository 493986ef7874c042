"""The agent's workers: starting them, giving each its sandboxes, and hearing from them."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import structlog
from prometheus_client.core import Metric

from hostagent.audit.trail import Entry
from hostagent.guest.client import Guest
from hostagent.guest.frames import Frame
from hostagent.sandbox import Sandbox
from hostagent.workers.calls import DROPPED, Credentials, News, Offer, WorkerSide
from hostagent.workers.channel import Channel
from hostagent.workers.distant import DistantGuest
from ramet.config import Settings
from ramet.errors import RametError
from ramet.traffic_wire import worker_of

log = structlog.get_logger()

WORKER_MODULE = "hostagent.workers.worker"
CPUS_FOR_A_WORKER = 16
EXIT_WAIT_S = 5
ANSWER_WAIT_S = 5


class _Worker:
    """The `AgentSide` of one."""

    def __init__(self, crew: "Crew") -> None:
        self._crew = crew
        self.guests: dict[int, DistantGuest] = {}
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", WORKER_MODULE, str(theirs.fileno())]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self.channel = Channel(ours, self, self._lost)

    def _lost(self) -> None:
        # A capture may be at any step. Adoption mends that after a kill -9, and so after this.
        log.error("a worker has ended, so the agent does too; sandboxes run on for the next", pid=self._process.pid)
        os._exit(1)

    def take(self, connection: socket.socket) -> None:
        self._crew.on_connection(connection)

    async def dial(self, key: int) -> socket.socket:
        if key not in self.guests:
            raise RametError(DROPPED)
        return await self.guests[key].link.dial()

    def receive(self, key: int, frame: Frame) -> None:
        self.guests[key].link.receive(frame)

    def broke(self, key: int, error: RametError) -> None:
        self.guests[key].link.on_broken(error)

    def note(self, news: list[News]) -> None:
        for each in news:
            self.guests[each.key].note(each)

    def record(self, entries: list[tuple[str, Entry]]) -> None:
        for sandbox_id, entry in entries:
            self._crew.on_entry(sandbox_id, entry)

    def closed(self, key: int) -> None:
        del self.guests[key]

    async def close(self) -> None:
        await self.channel.close()
        try:
            await asyncio.to_thread(self._process.wait, EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()


class Crew:
    """With no workers, each method does what the agent alone needs, which is mostly nothing."""

    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._keys = itertools.count()
        self.on_connection: Callable[[socket.socket], None] = socket.socket.close
        self.on_entry: Callable[[str, Entry], None] = lambda *_: None

    def __len__(self) -> int:
        return len(self._workers)

    @asynccontextmanager
    async def working(self, settings: Settings) -> AsyncIterator[None]:
        usual = len(os.sched_getaffinity(0)) // CPUS_FOR_A_WORKER
        try:
            for _ in range(usual if settings.agent_workers is None else settings.agent_workers):
                self._workers.append(_Worker(self))
            await asyncio.gather(*(worker.channel.ask(WorkerSide.start, settings) for worker in self._workers))
            yield
        finally:
            await asyncio.gather(*(worker.close() for worker in self._workers))

    def serve(self, token: str | None) -> None:
        for worker in self._workers:
            worker.channel.tell(WorkerSide.serve, token, len(self))

    def renew(self, credentials: Credentials) -> None:
        for worker in self._workers:
            worker.channel.tell(WorkerSide.renew, credentials)

    def stop_serving(self) -> None:
        self.on_connection = socket.socket.close
        for worker in self._workers:
            worker.channel.tell(WorkerSide.stop_serving)

    def pass_on(self, connection: socket.socket, number: int) -> None:
        """The caller may have learnt the number of workers from an earlier agent. It is then merely served slower."""
        with connection:
            self._workers[number % len(self)].channel.tell(WorkerSide.take, connection)

    def guest_for(self, sandbox_id: str, on_broken: Callable[[RametError], None]) -> Guest:
        if not self._workers:
            return Guest(on_broken)
        worker, key = self._workers[worker_of(sandbox_id, len(self))], next(self._keys)
        worker.guests[key] = DistantGuest(worker.channel, key, on_broken)
        return worker.guests[key]

    def offer(self, sandbox: Sandbox, access_token: str) -> None:
        """Let its worker serve it, unless a request would have to be refused. Call it when that may have changed."""
        if not isinstance(guest := sandbox.guest, DistantGuest):
            return

        def note(news: News) -> None:
            sandbox.log.merge(news.lines)
            if news.was_asked:
                sandbox.activity.note_request()

        vm, guest.on_news = sandbox.machine.vm, note
        is_plain = not (sandbox.gone or vm.stalled) and sandbox.untold_rewind is None
        offer = Offer(sandbox.id, access_token, sandbox.workload, vm.pid if sandbox.guard else None)
        guest.offer(offer if is_plain else None)

    async def catch_up(self, sandbox: Sandbox) -> None:
        """With what its worker has done for it."""
        if isinstance(sandbox.guest, DistantGuest):
            await sandbox.guest.channel.ask(WorkerSide.catch_up)

    async def hear_out(self) -> None:
        """Returns once every worker has told all that it has, unless one is stuck."""
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_WAIT_S):
                await asyncio.gather(*(worker.channel.ask(WorkerSide.catch_up) for worker in self._workers))

    @asynccontextmanager
    async def withheld(self, sandbox: Sandbox) -> AsyncIterator[None]:
        """New requests come to the agent. So does the first one afterwards, at which it is offered again."""
        if not isinstance(guest := sandbox.guest, DistantGuest):
            yield
            return
        guest.pauses += 1
        try:
            guest.offer(None)
            await self.catch_up(sandbox)
            yield
        finally:
            guest.pauses -= 1

    async def metrics(self) -> list[Metric]:
        """It fails unless all answer, since a sum that fell would be taken for a restart."""
        async with asyncio.timeout(ANSWER_WAIT_S):
            counted = await asyncio.gather(*(worker.channel.ask(WorkerSide.metrics) for worker in self._workers))
        return [family for families in counted for family in families]
