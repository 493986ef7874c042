"""Takes a sandbox back to a snapshot, under the same id and tokens.

One transaction gives up its run and leaves it in transit as that snapshot. Whatever fails after that, the reconciler
stops the old VM and resumes the sandbox.
"""

from sqlalchemy import Connection

from controlplane.db import catalogue, events, sandboxes, snapshots
from controlplane.db.catalogue import Tagged
from controlplane.db.database import deadline, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.fleet.members import Fleet
from controlplane.lifecycle import Lifecycle
from controlplane.plane import Plane
from controlplane.scheduler.needs import Need
from controlplane.starting import Starter
from controlplane.states import State
from ramet.blame import End
from ramet.errors import HostUnreachable, IncompatibleHost, InvalidRequest, NotFound, RametError, from_code
from ramet.telemetry.phases import lap, timed


def _check_size(row: SandboxRow, target: Tagged) -> None:
    theirs, ours = (target.cpu_count, target.memory_mb, target.disk_mb), (row.cpu_count, row.memory_mb, row.disk_mb)
    if theirs != ours if target.has_memory else target.disk_mb > row.disk_mb:
        raise InvalidRequest(
            f"The snapshot's CPUs, memory and disk are {theirs}, and the sandbox's {ours}. "
            "Create a new sandbox from it instead."
        )


def _check_it_can_start(fleet: Fleet, row: SandboxRow, target: Tagged) -> None:
    need = Need.of(row.resources, target.snapshot)
    known = [member.facts for member in fleet.members.values() if member.facts]
    if known and not any(map(need.runs_on, known)):
        raise IncompatibleHost(f"No host can restore {target.full_name}, so the sandbox is left as it is.")


def _go_back(db: Connection, seen: SandboxRow, target: Tagged, stay_paused: bool) -> SandboxRow | None:
    row = sandboxes.get(db, seen.id)
    if row is None or (row.state, row.epoch) != (seen.state, seen.epoch):
        return None
    if snapshots.get(db, target.snapshot_id) is None:
        raise NotFound(f"The snapshot {target.full_name} has just been deleted.")
    values: dict[str, object] = {
        "snapshot_id": target.snapshot_id,
        "base_id": target.snapshot_id,
        "checkpoint_id": None,
    }
    if row.shown_as == "running" and stay_paused:
        values |= {"end_code": End.PAUSED, "ends_at": now(), "expires_at": deadline(row.options.retention_s)}
    elif row.shown_as == "running":
        values |= {"end_code": End.ROLLED_BACK}
    events.add(db, row, "rolled_back", snapshot=target.full_name)
    if row.shown_as == "paused":
        return sandboxes.change(db, row, **values)
    return sandboxes.set_down(db, row, **values)


async def roll_back(plane: Plane, team_id: str, sandbox_id: str, snapshot: str, *, stay_paused: bool = False) -> None:
    """One that is paused stays so. One that runs does again when this returns, unless `stay_paused`."""
    lifecycle, starter, set_down = Lifecycle(plane), Starter(plane), None
    target = await plane.database.read(catalogue.resolve, team_id, snapshot)
    with plane.working_on(f"rollback of {sandbox_id}"), timed("controlplane", "rollback", sandbox_id):
        while set_down is None:
            row = await lifecycle.settled(team_id, sandbox_id, or_in_transit=True)
            _check_size(row, target)
            _check_it_can_start(plane.fleet, row, target)
            if row.shown_as == "running" and not stay_paused:
                plane.check_accepting()
            if row.state == State.RUNNING and starter.is_away(row.host_id):
                raise HostUnreachable(f"Host {row.host_id} does not answer, so sandbox {row.id} is left as it is.")
            set_down = await plane.database.run(_go_back, row, target, stay_paused)
        lap("record")
        await starter.stop(row, End.ROLLED_BACK)
        lap("host")
        await plane.collect(row.snapshot_id, row.checkpoint_id)
        try:
            if not set_down.in_transit or await lifecycle.arrive(set_down):
                return
        except NotFound:
            raise
        except RametError as error:
            told = f"Sandbox {row.id} is rolled back, and Ramet will keep trying to start it: {error}"
            raise from_code(error.code, told, error.status, error.blame) from None
    await lifecycle.settled(team_id, sandbox_id)
