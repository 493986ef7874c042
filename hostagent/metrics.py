"""Samples sandboxes' use of CPU, memory and disk. An idle guest is woken for it only when somebody asks."""

import asyncio
import time
from weakref import WeakKeyDictionary

from hostagent.runs import Runs
from hostagent.sandbox import Sandbox
from ramet.errors import RametError
from ramet.wire import Metric

INTERVAL_S = 5
FRESH_US = 1_000_000
ANSWER_TIMEOUT_S = 3
FIRST_WINDOW_S = 0.25


class Sampler:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._ticks = WeakKeyDictionary[Sandbox, tuple[int, int]]()
        """Each guest's: busy, and in all."""

    async def sample_the_busy(self) -> None:
        busy = [run.sandbox for run in self._runs.running.values() if run.sandbox.activity.is_busy]
        await asyncio.gather(*map(self._sample, busy))

    async def metrics(self, sandbox_id: str) -> list[Metric]:
        """Those of a running sandbox end with a fresh one, if its guest answers."""
        kept = self._runs.history(sandbox_id).metrics
        run = self._runs.running.get(sandbox_id)
        if run and not (kept and time.time_ns() // 1000 - kept[-1].at < FRESH_US):
            await self._sample(run.sandbox)
        return list(kept)

    async def _sample(self, sandbox: Sandbox) -> None:
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                now = await sandbox.guest.metrics()
                if sandbox not in self._ticks:  # The guest has counted since its template booted.
                    self._ticks[sandbox] = (now.cpu_busy, now.cpu_total)
                    await asyncio.sleep(FIRST_WINDOW_S)
                    now = await sandbox.guest.metrics()
        except (TimeoutError, RametError):
            return
        (busy, total), self._ticks[sandbox] = self._ticks[sandbox], (now.cpu_busy, now.cpu_total)
        share = (now.cpu_busy - busy) / (now.cpu_total - total) if now.cpu_total > total else 0
        metric = Metric(
            at=time.time_ns() // 1000,
            cpu_count=sandbox.machine.resources.cpu_count,
            cpu_used_pct=round(100 * min(max(share, 0), 1), 2),
            memory_used=now.memory_used,
            memory_total=now.memory_total,
            memory_cache=now.memory_cache,
            disk_used=now.disk_used,
            disk_total=now.disk_total,
        )
        sandbox.history.metrics.append(metric)
