"""The rows of new sandboxes: from a template, or as forks of a parent."""

import secrets
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sqlalchemy import Connection

from controlplane.db import catalogue, lineage, quotas, runs, sandboxes
from controlplane.db.catalogue import Tagged
from controlplane.db.database import deadline, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.schema import SYSTEM_TEAM
from controlplane.db.snapshots import SnapshotRow
from controlplane.options import Options
from controlplane.states import State
from ramet.blame import End
from ramet.errors import Conflict, InvalidRequest
from ramet.ids import new_id
from ramet.network_policy import NetworkPolicy
from ramet.rollout_wire import RUN_KEY
from ramet.telemetry.context import caller_key
from ramet.wire import Resources

# One statement for both, since statements are most of what a placement costs.
_STANDING = quotas.OF_TEAM.add_columns(catalogue.SNAPSHOT_OF_TAG.scalar_subquery())


class IdempotencyMismatch(Conflict):
    code = "idempotency_request_mismatch"


@dataclass(frozen=True)
class NewSandbox:
    template: str
    timeout_s: int
    metadata: dict[str, str] = field(default_factory=dict)
    envs: dict[str, str] = field(default_factory=dict)
    cpu_count: int | None = None
    memory_mb: int | None = None
    disk_mb: int | None = None
    from_disk: bool = False
    network: NetworkPolicy = field(default_factory=NetworkPolicy)
    """Also for a sandbox from a snapshot, whatever policy the snapshot's source had."""
    options: Options = field(default_factory=Options)
    secure: bool = True
    idempotency_key: str | None = None
    request_digest: str | None = None


def _token() -> str:
    return secrets.token_hex(24)


def _made_before(db: Connection, team_id: str, wanted: NewSandbox, *, only_reads: bool = False) -> SandboxRow | None:
    earlier = sandboxes.by_idempotency_key(db, team_id, wanted.idempotency_key) if wanted.idempotency_key else None
    if earlier is None:
        return None
    if earlier.end_code == End.NOT_STARTED:  # Nobody was given that one, so the key is still unspent.
        if not only_reads:
            sandboxes.change(db, earlier, idempotency_key=None)
        return None
    if earlier.request_digest != wanted.request_digest:
        raise IdempotencyMismatch("This Idempotency-Key was used for a create with other options. Use a new key.")
    return earlier


def _size(template: Tagged, wanted: NewSandbox) -> Resources:
    own = (template.cpu_count, template.memory_mb, template.disk_mb)
    size = (wanted.cpu_count or own[0], wanted.memory_mb or own[1], max(wanted.disk_mb or 0, own[2]))
    if template.has_memory and not wanted.from_disk and size != own:
        raise InvalidRequest(
            f"cpuCount and memoryMB cannot differ from the snapshot's, {own[0]} and {own[1]}, nor its disk from "
            f'{own[2]} MiB, unless it is booted from its files with metadata={{"ramet.boot": "disk"}}.'
        )
    return Resources(cpu_count=size[0], memory_mb=size[1], disk_mb=size[2])


class Source(NamedTuple):
    template: Tagged
    size: Resources


def _source(db: Connection, team_id: str, wanted: NewSandbox) -> Source:
    template = catalogue.resolve(db, team_id, wanted.template)
    return Source(template, _size(template, wanted))


def look_ahead(db: Connection, team_id: str, wanted: NewSandbox) -> Source | SandboxRow:
    """What a create would start, by which its host is chosen. Or the sandbox that its idempotency key was spent on."""
    return _made_before(db, team_id, wanted, only_reads=True) or _source(db, team_id, wanted)


class Added(NamedTuple):
    row: SandboxRow | None
    uncounted: str | None = None
    """A template whose count of sandboxes is left to the caller."""


def add_from_template(
    db: Connection,
    sandbox_id: str,
    team_id: str,
    wanted: NewSandbox,
    worker_id: str,
    placed: tuple[str, Source] | None = None,
) -> Added:
    """If the idempotency key is spent, gives the sandbox that it was spent on.

    `placed` is a host, and what it was chosen for. If the template has another snapshot by now, nothing is added.
    """
    if earlier := _made_before(db, team_id, wanted):
        return Added(earlier)
    template, size = placed[1] if placed else _source(db, team_id, wanted)
    keys = {"team_id": team_id, "id": template.template_id, "tag": template.tag}
    *limits, snapshot_id = db.execute(_STANDING, keys).one()
    if snapshot_id != template.snapshot_id:
        return Added(None)
    # Its pause at the timeout cannot be refused, so this is the moment for that.
    quotas.check_against(db, team_id, limits, [size], storing=int(wanted.options.pause_on_timeout))
    runs.admit(db, team_id, run := wanted.metadata.get(RUN_KEY), [size])
    row = SandboxRow(
        parent_id=template.sandbox_id,
        root_id=lineage.root_of(db, template.sandbox_id) if template.sandbox_id else sandbox_id,
        origin="create",
        source=template.full_name,
        base_id=template.snapshot_id,
        key_id=caller_key(),
        run=run,
        next_snapshot_id=None,
        end_reason=None,
        id=sandbox_id,
        team_id=team_id,
        host_id=placed[0] if placed else template.host_id,
        worker_id=worker_id,
        state=State.STARTING,
        epoch=1,
        template_id=template.template_id,
        template_name=template.name,
        snapshot_id=template.snapshot_id,
        cpu_count=size.cpu_count,
        memory_mb=size.memory_mb,
        disk_mb=size.disk_mb,
        access_token=_token() if wanted.secure else "",
        traffic_token=None if wanted.options.public_traffic else _token(),
        metadata=wanted.metadata,
        network=wanted.network,
        options=wanted.options,
        idempotency_key=wanted.idempotency_key,
        request_digest=wanted.request_digest,
        started_at=now(),
        ends_at=now(),
    )
    sandboxes.add(db, [row])
    if template.team_id == SYSTEM_TEAM:
        return Added(row)
    if db.dialect.name != "sqlite":  # Transactions run side by side there, and would all collide on the count.
        return Added(row, template.template_id)
    catalogue.count_spawns(db, {template.template_id: 1})
    return Added(row)


def child_of(parent: SandboxRow, snapshot_id: str, worker_id: str | None) -> SandboxRow:
    return replace(
        parent,
        id=new_id(),
        state=State.STARTING,
        epoch=1,
        parent_id=parent.id,
        root_id=parent.root_id or parent.id,
        origin="fork",
        key_id=caller_key(),
        end_code=None,
        expires_at=None,
        snapshot_id=snapshot_id,
        access_token=parent.access_token and _token(),
        traffic_token=parent.traffic_token and _token(),
        idempotency_key=None,
        request_digest=None,
        worker_id=worker_id,
        checkpoint_id=None,
        checkpointed_at=None,
        rewinds=0,
        rewound_to=None,
    )


def paused_child_of(parent: SandboxRow, snapshot: SnapshotRow, origin: str, keep_s: int | None) -> SandboxRow:
    """It has never run, and costs no host anything."""
    return replace(
        child_of(parent, snapshot.id, None),
        state=State.PAUSED,
        end_code=End.PAUSED,
        origin=origin,
        host_id=snapshot.host_id,
        network_unconfirmed=False,
        started_at=now(),
        ends_at=now(),
        expires_at=deadline(keep_s),
    )
