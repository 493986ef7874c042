"""The messages of the host agent's API, which the control plane calls."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints

from ramet.blame import Blame, End
from ramet.network_policy import NetworkPolicy

AGENT_PREFIX = "/agent/v1"
AGENT_TOKEN_HEADER = "ramet-agent-token"
CLUSTER_HEADER = "ramet-cluster"
"""The id of the caller's database, where no certificate stands for it."""
SANDBOX_ID_HEADER = "e2b-sandbox-id"
FORMAT_TRAIT = "snapshot format"

Identifier = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9-]{0,127}$")]
Envs = dict[
    Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")], Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
]
Purpose = Literal["fork", "pause", "snapshot"]
Level = Literal["debug", "info", "warn", "error"]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Resources(Message):
    cpu_count: int
    memory_mb: int
    disk_mb: int


class Start(Message):
    epoch: int
    snapshot_id: Identifier
    resources: Resources
    access_token: str
    envs: Envs = {}
    """Added to those that the snapshot holds."""
    from_disk: bool = False
    """Boot the snapshot's disk, and leave its memory unused."""
    resumes: bool = False
    """The snapshot is this sandbox's own pause. If that has no memory, its boot is not worth keeping for others."""
    network: NetworkPolicy | None = None
    """In place of the policy that the snapshot holds."""
    leased: bool = False
    """It may be restarted elsewhere from a checkpoint, so it runs only while the host's lease lasts."""
    rewound_to: int | None = None
    """When the checkpoint was taken, if this start takes the sandbox back to one."""
    bare: bool = False
    """Boot the snapshot's disk, and run nothing that is on it: not even its template's start command."""


class SetNetwork(Message):
    epoch: int
    network: NetworkPolicy


class Capture(Message):
    epoch: int
    snapshot_id: Identifier
    purpose: Purpose
    """A fork's snapshot lives in the agent's memory, a pause's on the host's disk, and the rest in the blob store."""
    require_answer: bool = False
    memory: bool = True
    end: End = End.PAUSED
    """What requests to the sandbox are told after a pause."""
    only_if_idle: bool = False
    """Refuse with a conflict, unless the host would still name the sandbox in a `Shortage`."""


class Ended(Message):
    epoch: int
    reason: str
    end: End = End.UNKNOWN


class Pause(Message):
    epoch: int
    snapshot_id: Identifier


class Pauses(Message):
    latest: dict[str, Pause]
    """Of the sandboxes that this agent has paused lately."""


class BaseTemplate(Message):
    snapshot_id: Identifier
    resources: Resources


class Abilities(Message):
    """Which snapshots a host can start."""

    host_class: str
    """Hosts with the same one restore each other's memory."""
    also_restores: tuple[str, ...] = ()
    """Older classes, for which it keeps an engine."""
    disk_format: str
    release: str | None = None
    traits: dict[str, dict[str, str]] = {}
    """What each of its classes stands for, to tell an operator."""


def differences(then: Mapping[str, object], now: Mapping[str, object], verb: str = "is") -> str | None:
    """Words an obstacle."""
    changed = (key for key in then if key in now and then[key] != now[key])
    return "; ".join(f"its {key} was {then[key]} and this host's {verb} {now[key]}" for key in changed) or None


class HostFacts(Abilities):
    """What the scheduler needs to know of a host. Sizes are in MiB."""

    cpu_count: int
    memory_mb: int
    promisable_mb: int
    """The most that the sizes of its sandboxes may add up to."""
    spare_mb: int
    """What is really free now, beyond the reserve."""
    max_sandboxes: int
    sandbox_count: int = 0
    promised_mb: int = 0
    """What it has admitted, builds included."""
    idle_cpus: float = 0
    holds: tuple[str, ...] = ()
    """Snapshots that it has used lately, and their base layers, the latest first. Not all of them."""


class Idler(Message):
    id: str
    private_mb: int
    """What its pause would free."""


class Shortage(Message):
    short_mb: int
    idlers: list[Idler]
    """The longest idle first."""


class Report(Message):
    running: dict[str, int]
    """The epoch of every sandbox that the host holds."""
    ended: dict[str, Ended]
    """Sandboxes that ended lately without being told to."""
    busy: list[str] = []
    """Sandboxes with a start or a capture under way."""
    facts: HostFacts | None = None
    leaving: str | None = None
    """Why the host is about to vanish, if it is."""
    shortage: Shortage | None = None
    """While the host is short of memory."""
    journal_end: int = 0
    """The position after the last that it has noted for the audit trail."""


class LogLine(Message):
    at: int
    """Microseconds since the Unix epoch."""
    level: Level
    message: str


class Metric(Message):
    """Sizes are in bytes."""

    at: int
    cpu_count: int
    cpu_used_pct: float
    memory_used: int
    memory_total: int
    memory_cache: int
    disk_used: int
    disk_total: int


class SnapshotStatus(Message):
    durable: bool
    host_class: str | None = None
    disk_format: str | None = None
    base_layer: str | None = None
    """The layer that it shares with all else from the same image."""


class Failure(Message):
    """The body of every error, in the shape that E2B's SDKs parse."""

    code: int
    message: str
    error_code: str
    blame: Blame = Blame.UNKNOWN
