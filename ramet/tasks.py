"""Background work and claims that have an owner."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any, Generic, Self, TypeVar

import structlog

from ramet.errors import RametError, explain

log = structlog.get_logger()
T = TypeVar("T")

LONGEST_WAIT_S = 3


def log_failure(what: str, error: BaseException, **context: object) -> None:
    expected = isinstance(error, RametError | OSError)
    log.error(f"{what} failed", error=str(explain(error)), exc_info=None if expected else error, **context)


async def outwait(work: asyncio.Future[Any]) -> None:
    """Returns once it has ended, well or not. A cancellation waits for that too, so that no undo runs beside it."""
    cancelled: asyncio.CancelledError | None = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if not work.cancelled():
        work.exception()  # The caller reads it, unless it has an error of its own.
    if cancelled:
        raise cancelled


class Background:
    """Keeps tasks alive, logs their failures and ends them on `close`."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, what: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # A context of its own: it is no part of the request that happened to set it off.
        task = asyncio.create_task(work, name=what, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def repeat(self, what: str, interval_s: float, step: Callable[[], Awaitable[object]]) -> None:
        async def loop() -> None:
            while True:
                await asyncio.sleep(interval_s)
                try:
                    await step()
                except Exception as error:
                    log_failure(what, error)

        self.start(what, loop())

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log_failure(task.get_name(), error)

    async def wait(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.wait()


class Lease:
    """A claim on something, which is given up once however often it is released."""

    def __init__(self, release: Callable[[], None]) -> None:
        self._release: Callable[[], None] | None = release

    def release(self) -> None:
        release, self._release = self._release, None
        if release:
            release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Quiet:
    """Lets work that can wait do so, until nothing urgent has happened for a while."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s, self._quiet_at, self._rushes = interval_s, 0.0, 0

    @property
    def reigns(self) -> bool:
        return not self._rushes and time.monotonic() >= self._quiet_at

    def disturb(self, at_least_s: float = 0) -> None:
        self._quiet_at = max(self._quiet_at, time.monotonic() + max(self._interval_s, at_least_s))

    @contextmanager
    def rush(self) -> Iterator[None]:
        """Urgent work. On a host where it was slow, what follows it is slow too, so the wait is as long again."""
        began = time.monotonic()
        self._rushes += 1
        try:
            yield
        finally:
            self._rushes -= 1
            self.disturb(min(time.monotonic() - began, LONGEST_WAIT_S))

    async def wait(self) -> None:
        while not self.reigns:
            await asyncio.sleep(self._interval_s if self._rushes else self._quiet_at - time.monotonic())


class SingleFlight(Generic[T]):
    """Runs a piece of work once, however many ask for it meanwhile. A caller that gives up does not stop it."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[T]] = {}

    async def run(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self._running.get(key)
        if task is None or task.done():
            task = self._running[key] = asyncio.create_task(work())
            task.add_done_callback(lambda done: self._forget(key, done))
        return await asyncio.shield(task)

    def _forget(self, key: str, task: asyncio.Task[T]) -> None:
        if self._running.get(key) is task:
            del self._running[key]
        if not task.cancelled():
            task.exception()  # Those who still wait get it. If none does, it is of no interest.

    async def wait(self) -> None:
        while self._running:
            await asyncio.wait(self._running.values())
