"""Blocking work on files that its caller is about to close."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from ramet.files import MIB

T = TypeVar("T")
_MAX_BATCH_S = 0.1


async def in_thread(work: Callable[[], T]) -> T:
    """Cancellation waits for the end of `work`, so keep it short."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # Of no interest to a caller that has given up.
        raise


async def in_batches(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Iterate in a thread, about a MiB at a time. Empty pieces give long work the chance to be cancelled."""
    iterator = iter(pieces)

    def batch() -> list[bytes]:
        taken, size, deadline = [], 0, time.monotonic() + _MAX_BATCH_S
        for piece in iterator:
            taken.append(piece)
            size += len(piece)
            if size >= MIB or time.monotonic() > deadline:
                break
        return taken

    while taken := await in_thread(batch):
        yield b"".join(taken)


async def exhaust(pieces: Iterable[bytes]) -> None:
    async for _ in in_batches(pieces):
        pass
