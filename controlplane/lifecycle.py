"""The life of a sandbox: create, fork, pause, resume, snapshot, kill. It knows no HTTP.

Each step is recorded before the host is asked to take it, and confirmed after. If the confirmation finds that the
sandbox was killed meanwhile, the step is undone. If the host does not answer, the reconciler learns what it did.
"""

import asyncio
import time

from controlplane import pausing, policies
from controlplane.creation import NewSandbox
from controlplane.creator import Creator
from controlplane.db import catalogue, sandboxes
from controlplane.db.catalogue import Tagged
from controlplane.db.database import SECOND, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.forking import Fork
from controlplane.names import Reference
from controlplane.plane import Plane
from controlplane.starting import Launch, Starter, scheduler_of
from controlplane.states import SHOWN_AS, UNDER_WAY, State, about, not_found
from ramet.blame import End
from ramet.errors import Busy, Conflict, HostUnreachable, NotFound, RametError, SandboxGone
from ramet.ids import new_id
from ramet.network_policy import NetworkPolicy
from ramet.rollout_wire import Forks
from ramet.telemetry.phases import lap, timed
from ramet.wire import Capture

SETTLE_TIMEOUT_S = 45
SETTLE_POLL_S = 0.02
RESUMED_FOR_S = 300
_IN_TRANSIT_FOR = {End.ROLLED_BACK: "being rolled back"}


class Lifecycle:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._host, self._run = plane, plane.fleet.host, plane.database.run
        self._starter, self._creator = Starter(plane), Creator(plane)

    async def get(self, team_id: str, sandbox_id: str) -> SandboxRow:
        row = await self._plane.database.read(sandboxes.get, sandbox_id)
        if row is None or row.team_id != team_id:
            raise not_found(sandbox_id, None, End.UNKNOWN)
        if row.state not in SHOWN_AS:
            raise not_found(sandbox_id, row.end_reason, row.end)
        return row

    async def settled(self, team_id: str, sandbox_id: str, *, or_in_transit: bool = False) -> SandboxRow:
        """The sandbox once it is running or paused. The SDK would read a 409 for "busy" as "already paused"."""
        deadline = time.monotonic() + SETTLE_TIMEOUT_S
        while True:
            row = await self.get(team_id, sandbox_id)
            if row.state not in UNDER_WAY and (or_in_transit or not row.in_transit):
                return row
            if row.state in UNDER_WAY and row.worker_id is None and self._starter.is_away(row.host_id):
                raise HostUnreachable(
                    f"Host {row.host_id} stopped answering while sandbox {sandbox_id} was {row.state} there. Lest it "
                    "run twice, it stays so until that host answers or is removed."
                )
            if time.monotonic() > deadline:
                doing = _IN_TRANSIT_FOR.get(row.end, "moving to another host") if row.in_transit else row.state
                raise Busy(f"Sandbox {sandbox_id} is still {doing}.")
            await asyncio.sleep(SETTLE_POLL_S)

    async def _running(
        self, team_id: str, sandbox_id: str, refusal: type[RametError], *, or_in_transit: bool = False
    ) -> SandboxRow:
        row = await self.settled(team_id, sandbox_id, or_in_transit=or_in_transit)
        if row.shown_as == "paused":
            error = refusal(f"Sandbox {sandbox_id} is paused. Connect to it to resume it.")
            error.code, error.blame = row.end.value, row.end.blame
            raise error
        return row

    async def create(self, team_id: str, wanted: NewSandbox) -> SandboxRow:
        with timed("controlplane", "create"):
            return await self._creator.create(team_id, wanted)

    async def connect(
        self,
        team_id: str,
        sandbox_id: str,
        timeout_s: int,
        *,
        reboot: bool,
        cpu_count: int | None = None,
        memory_mb: int | None = None,
    ) -> tuple[SandboxRow, bool]:
        """Also says whether the sandbox had to be resumed. A running one's life is only ever extended."""
        while True:
            row = await self.settled(team_id, sandbox_id)
            if row.state == State.RUNNING:
                ends_at = now() + timeout_s * SECOND
                if extended := (row if row.ends_at >= ends_at else await self._run(sandboxes.extend, row, ends_at)):
                    return extended, False
                continue
            self._plane.check_accepting()
            size = (cpu_count or row.cpu_count, memory_mb or row.memory_mb)
            if not reboot and size != (row.cpu_count, row.memory_mb):
                await self._run(pausing.check_resizable, row)
            if resumed := await self._starter.resume(row, Launch(timeout_s, from_disk=reboot), size):
                return resumed, True

    async def arrive(self, row: SandboxRow, *, on: str | None = None) -> SandboxRow | None:
        """Resume a sandbox that is paused in transit, with its times as they are. None if it is no longer as seen.

        It waits for no room. `on` is the one host to try, cordoned or not.
        """
        return await self._starter.resume(row, Launch(None), on=on)

    async def resume_for_traffic(self, row: SandboxRow) -> None:
        """For a sandbox with `resume_on_traffic`. Returns once it runs, whoever resumed it."""
        row = await self.settled(row.team_id, row.id)
        if row.state == State.RUNNING:
            return
        if not await self._run(sandboxes.paused_with_memory, row):
            raise SandboxGone("it is paused with its files only, which traffic does not resume; connect to it", row.end)
        await self.connect(row.team_id, row.id, max(row.options.timeout_s, RESUMED_FOR_S), reboot=False)

    async def set_retention(self, team_id: str, sandbox_id: str, retention_s: int | None) -> None:
        while not await self._run(pausing.set_retention, await self.get(team_id, sandbox_id), retention_s):
            pass

    async def set_timeout(self, team_id: str, sandbox_id: str, timeout_s: int, *, only_longer: bool = False) -> None:
        while True:
            row = await self._running(team_id, sandbox_id, NotFound, or_in_transit=True)
            ends_at = max(now() + timeout_s * SECOND, row.ends_at if only_longer else 0)
            if await self._run(pausing.set_end, row, ends_at):
                return

    async def update_network(self, team_id: str, sandbox_id: str, policy: NetworkPolicy) -> None:
        while True:
            row = await self._running(team_id, sandbox_id, NotFound)
            with about(row.id):
                if await policies.change(self._plane, row, policy):
                    return

    async def pause(
        self,
        team_id: str,
        sandbox_id: str,
        *,
        memory: bool = True,
        require_answer: bool = False,
        end: End = End.PAUSED,
        only_if_overdue: bool = False,
        only_if_idle: bool = False,
        despite_quota: bool = False,
    ) -> None:
        snapshot_id, running, row = new_id("snap-"), None, None
        is_asked_for = end == End.PAUSED and not (only_if_overdue or despite_quota)
        try:
            with self._plane.working_on(sandbox_id, snapshot_id), timed("controlplane", "pause", sandbox_id):
                while row is None:
                    running = await self._running(team_id, sandbox_id, Conflict, or_in_transit=True)
                    if only_if_overdue and running.ends_at > now():
                        return
                    if running.state == State.RUNNING:
                        arguments = (running, snapshot_id, memory, end, self._origin(running))
                        row = await self._run(pausing.begin_pause, *arguments, is_asked_for=is_asked_for)
                    elif end != End.PAUSED:
                        raise Conflict(f"Sandbox {sandbox_id} is on its way to another host already.")
                    elif await self._run(pausing.stay_paused, running):
                        return
                lap("record")
                request = Capture(
                    epoch=row.epoch,
                    snapshot_id=snapshot_id,
                    purpose="pause",
                    require_answer=require_answer,
                    memory=memory,
                    end=end,
                    only_if_idle=only_if_idle,
                )
                try:
                    with about(row.id):
                        await self._host(row.host_id).capture(row.id, request)
                except HostUnreachable:
                    raise  # The snapshot may be all that is left of the sandbox, so the row must keep naming it.
                except Exception:
                    await self._run(pausing.undo_pause, row)
                    raise
                lap("host")
                if not await self._run(pausing.finish_pause, row):
                    raise not_found(row.id, "it was killed while it paused", End.KILLED)
                lap("confirm")
                scheduler_of(self._plane).publisher.publish_later(row.host_id, snapshot_id)
        finally:
            await self._plane.collect(
                snapshot_id, *((last.snapshot_id, last.checkpoint_id) if (last := row or running) else ())
            )

    def _origin(self, row: SandboxRow) -> pausing.Origin:
        return pausing.origin(self._plane.id, self._plane.fleet, row)

    async def fork(self, team_id: str, sandbox_id: str, count: int, timeout_s: int) -> list[SandboxRow | RametError]:
        parent = await self._running(team_id, sandbox_id, Conflict)
        # E2B's route takes a timeout of 0.
        return await self.fork_from(parent, Forks.model_construct(count=count, timeout_s=timeout_s))

    async def fork_from(self, parent: SandboxRow, wanted: Forks) -> list[SandboxRow | RametError]:
        """`parent` is running or paused."""
        self._plane.check_accepting()
        with timed("controlplane", "fork", parent.id):
            return await Fork(self._plane, parent, wanted).run()

    async def snapshot(self, team_id: str, sandbox_id: str, name: str | None, *, memory: bool = True) -> Tagged:
        reference = Reference.for_naming(name, team_id) if name else None
        if reference:
            await self._run(catalogue.check_name_is_free, reference)
        row = await self._running(team_id, sandbox_id, NotFound)
        snapshot_id, replaced = new_id("snap-"), list[str]()
        try:
            with self._plane.working_on(snapshot_id), timed("controlplane", "snapshot", row.id):
                await self._run(pausing.begin_snapshot, row, reference, snapshot_id, memory, self._origin(row))
                lap("record")
                with about(row.id):
                    await self._host(row.host_id).capture(
                        row.id, Capture(epoch=row.epoch, snapshot_id=snapshot_id, purpose="snapshot", memory=memory)
                    )
                lap("host")
                tagged, replaced = await self._run(pausing.finish_snapshot, row, reference, snapshot_id)
                lap("confirm")
                scheduler_of(self._plane).publisher.publish_later(row.host_id, snapshot_id)
                return tagged
        finally:
            await self._plane.collect(snapshot_id, *replaced)

    async def kill(self, team_id: str, sandbox_id: str, reason: str = "it was killed") -> None:
        row = await self.get(team_id, sandbox_id)
        with timed("controlplane", "kill", row.id):
            while not await self._run(sandboxes.end, row, reason, End.KILLED):
                row = await self.get(team_id, sandbox_id)
            lap("record")
            await self._starter.stop(row)
            lap("host")
        await self._plane.collect(row.snapshot_id, row.next_snapshot_id, row.checkpoint_id)
