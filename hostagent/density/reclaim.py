"""Takes memory back from sandboxes: the host's cache of their disks, and the caches of guests that are idle."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from hostagent.admission import Admission
from hostagent.density.usage import private_bytes, usage_of
from hostagent.runs import Runs
from hostagent.sandbox import Sandbox
from hostagent.templates.shell import write_bytes
from ramet.config import Settings
from ramet.errors import RametError
from ramet.files import MIB
from ramet.tasks import Background
from ramet.telemetry.metrics import RECLAIMS
from ramet.wire import Idler, Shortage

# A guest that has moved less has little in its cache but what it shares with its snapshot's other sandboxes. That
# costs nothing as it is, and would be the guest's own once it was read again.
WORTH_TRIMMING_BYTES = 64 * MIB
TRIM_TIMEOUT_S = 60
TRIMS_AT_ONCE = 8
_DROP_CACHES, _FILES_ONLY = "/proc/sys/vm/drop_caches", b"1"


@dataclass
class _Marks:
    """How much a sandbox had moved when each cache was last emptied."""

    host_cache: int = 0
    guest_cache: int = 0
    is_writing_back: bool = False
    is_trimming: bool = False


class Reclaimer:
    def __init__(self, runs: Runs, admission: Admission, settings: Settings, background: Background) -> None:
        self._runs, self._admission, self._settings, self._background = runs, admission, settings, background
        self._marks = WeakKeyDictionary[Sandbox, _Marks]()
        self._trims = asyncio.Semaphore(TRIMS_AT_ONCE)

    def _sandboxes(self) -> Iterator[Sandbox]:
        return (run.sandbox for run in self._runs.running.values() if not run.sandbox.gone)

    async def step(self) -> None:
        """Look at every sandbox, and start what is due. It waits for no guest and no disk."""
        pids = {sandbox: sandbox.machine.vm.pid for sandbox in self._sandboxes()}
        usages = await asyncio.to_thread(lambda: [usage_of(pid) for pid in pids.values()]) if pids else []
        is_short = self._admission.short_mb() > 0
        for sandbox, usage in zip(pids, usages, strict=True):
            if usage and not sandbox.gone:
                sandbox.activity.note(usage)
                marks = self._marks.setdefault(sandbox, _Marks())
                self._bound_host_cache(sandbox, marks)
                if self._is_worth_trimming(sandbox, marks, is_short):
                    marks.is_trimming = True
                    self._background.start("trimming a guest's cache", self._trim(sandbox, marks))

    def _bound_host_cache(self, sandbox: Sandbox, marks: _Marks) -> None:
        moved, bound = sandbox.activity.moved_bytes, self._settings.sandbox_cache_mb * MIB
        is_over = 0 < bound <= moved - marks.host_cache
        # What was dirty at the last step can go only now. A capture must not find the disk taken up with this.
        if (is_over or marks.is_writing_back) and not sandbox.exclusive.locked():
            marks.host_cache, marks.is_writing_back = moved, is_over
            RECLAIMS.labels("host_cache").inc()
            self._background.start("dropping a disk's cache", sandbox.machine.root.disk.drop_cache())

    def _is_worth_trimming(self, sandbox: Sandbox, marks: _Marks, is_short: bool) -> bool:
        activity, after_s = sandbox.activity, self._settings.trim_after_idle_s
        is_due = activity.idle_s > 0 if is_short else 0 < after_s <= activity.idle_s
        has_grown = activity.moved_bytes - marks.guest_cache >= WORTH_TRIMMING_BYTES
        return sandbox.machine.vm.returns_freed_pages and is_due and has_grown and not marks.is_trimming

    async def _trim(self, sandbox: Sandbox, marks: _Marks) -> None:
        """The guest frees its cache of files, and its balloon then reports those pages like any others."""
        try:
            with suppress(RametError, TimeoutError):  # One that does not answer is not asked again until it has grown.
                async with self._trims, asyncio.timeout(TRIM_TIMEOUT_S):
                    await sandbox.guest.sync()
                    await write_bytes(sandbox.guest, _DROP_CACHES, _FILES_ONLY)
                    RECLAIMS.labels("guest_cache").inc()
        finally:
            marks.guest_cache, marks.is_trimming = sandbox.activity.moved_bytes, False

    def can_spare(self, sandbox: Sandbox) -> bool:
        """Whether a pause would cut nothing short."""
        return sandbox.activity.idle_s >= self._settings.set_aside_after_idle_s and not sandbox.guest.is_in_use

    def shortage(self) -> Shortage | None:
        """Only a control plane can pause a sandbox, and only it knows which of them allow that."""
        if (short_mb := self._admission.short_mb()) <= 0:
            return None
        idle = sorted(filter(self.can_spare, self._sandboxes()), key=lambda sandbox: -sandbox.activity.idle_s)
        return Shortage(
            short_mb=short_mb,
            idlers=[Idler(id=each.id, private_mb=private_bytes(each.machine.vm.pid) // MIB) for each in idle],
        )
