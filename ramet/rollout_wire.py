"""The messages of the routes for rollouts and runs, which E2B does not have. See docs/rollouts.md."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from ramet.team_wire import Limit
from ramet.wire import Failure, Message

RUN_KEY = "ramet.run"
"""The metadata by which a sandbox joins a run."""
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
NAME_RULE = "up to 128 letters, digits, dots, - and _, with a letter or a digit first"
MAX_LABELS = 64

Seconds = Annotated[int, Field(ge=1, le=100 * 365 * 24 * 3600)]
Closing = Literal["pause", "kill"]
Standing = Literal["running", "paused", "ended"]
LabelName = Annotated[str, StringConstraints(pattern=r"^[^\x00]+$", max_length=128)]
LabelValue = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=1024)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Forks(_Request):
    count: int = Field(default=1, ge=1)
    timeout_s: Seconds = 300
    purpose: Literal["fork", "grader", "baseline"] = "fork"
    """A grader boots the files alone. A baseline is a fork that is only looked at. Both are cut off and short-lived."""
    keep_network: bool = False
    """For a grader: its parent's policy, in place of no network."""


class Forked(Message):
    """One of the two."""

    sandbox_id: str | None = None
    error: Failure | None = None


class NewGroup(_Request):
    keep_s: Seconds = 3600
    """From its last fork."""


class Rollback(_Request):
    snapshot: Annotated[str, StringConstraints(pattern=r"^[^\x00]+$", max_length=512)]


class Marks(_Request):
    """What is not named stays as it is, and None removes."""

    reward: Annotated[float, Field(ge=-1e15, le=1e15)] | None = None
    labels: dict[LabelName, LabelValue | None] = Field(default={}, max_length=MAX_LABELS)


class Node(Message):
    """A sandbox in its family's tree. It is kept for the audit trail's retention after the sandbox has ended."""

    sandbox_id: str
    parent_id: str | None
    """The sandbox that it was forked from, or that its snapshot was taken of."""
    root_id: str
    origin: str
    """create, fork, group, grader, baseline or restore."""
    source: str | None
    """The template or snapshot that its line was last created from."""
    run: str | None
    key_id: str | None
    state: Standing
    end_code: str | None
    host_id: str
    cpu_count: int
    memory_mb: int
    created_at: datetime
    ended_at: datetime | None
    seconds: float
    """How long it has run."""
    reward: float | None
    labels: dict[str, str]
    children: int = 0
    """Without the baselines that were started only to be listed."""
    children_reward: float | None = None
    """The mean of those that have one."""


class SnapshotNode(Message):
    name: str
    id: str
    parent_id: str | None
    """The snapshot that its sandbox had last taken, started from or gone back to."""
    sandbox_id: str | None
    has_memory: bool
    created_at: datetime


class RunOptions(_Request):
    """What is not named stays as it is. None is no limit, or no lease."""

    max_sandboxes: Limit | None = None
    max_memory_mb: Limit | None = None
    max_cpu_count: Limit | None = None
    lease_s: Seconds | None = None
    on_expiry: Closing = "pause"


class CloseRun(_Request):
    action: Closing


class RunUsage(Message):
    sandboxes: int
    """All that it has had."""
    running: int
    paused: int
    seconds: float
    cpu_seconds: float
    memory_mb_seconds: float
    rewards: int
    mean_reward: float | None


class RunView(Message):
    name: str
    state: str
    """open, expired, paused or killed."""
    closing: Closing | None
    """What is still being done to its sandboxes."""
    created_at: datetime
    max_sandboxes: int | None
    max_memory_mb: int | None
    max_cpu_count: int | None
    lease_s: int | None
    lease_ends_at: datetime | None
    on_expiry: Closing
    usage: RunUsage


class Member(Message):
    """A sandbox's part in a checkpoint."""

    sandbox_id: str
    snapshot: str | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    error: Failure | None = None
    restored_as: str | None = None
    """After a restore: the same id if the sandbox was still there."""


class Checkpoint(Message):
    name: str
    created_at: datetime
    is_complete: bool
    """False while it is being taken, and for good if that was cut short."""
    count: int
    members: list[Member] = Field(default_factory=list)
    """Not in a list of checkpoints."""
