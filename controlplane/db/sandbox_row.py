"""A sandbox, as the database has it."""

from dataclasses import dataclass, field

from controlplane.options import Options
from controlplane.states import SHOWN_AS, State
from ramet.blame import IN_TRANSIT, End
from ramet.network_policy import NetworkPolicy
from ramet.wire import Resources


@dataclass(frozen=True)
class SandboxRow:
    id: str
    team_id: str
    host_id: str
    state: State
    epoch: int
    """Counts attempts to run it, and so fences whatever is left of an earlier one."""
    template_id: str
    template_name: str | None
    parent_id: str | None
    """The sandbox that it was forked from, or that its snapshot was taken of."""
    snapshot_id: str | None
    """While starting, what it starts from. After that, its last pause."""
    next_snapshot_id: str | None
    """The snapshot that a pause is making."""
    cpu_count: int
    memory_mb: int
    disk_mb: int
    access_token: str
    metadata: dict[str, str]
    started_at: int
    ends_at: int
    end_reason: str | None
    network: NetworkPolicy = field(default_factory=NetworkPolicy)
    network_unconfirmed: bool = False
    """The host may be enforcing another policy."""
    options: Options = field(default_factory=Options)
    traffic_token: str | None = None
    """Only for a sandbox whose ports are not public."""
    end_code: str | None = None
    """Why it is paused or has ended: one of `End`."""
    expires_at: int | None = None
    """When a paused sandbox is deleted."""
    idempotency_key: str | None = None
    request_digest: str | None = None
    worker_id: str | None = None
    """The control plane that is starting, pausing or resuming it."""
    checkpoint_id: str | None = None
    checkpointed_at: int | None = None
    rewinds: int = 0
    rewound_to: int | None = None
    """When the checkpoint that it last went back to was taken."""
    root_id: str | None = None
    origin: str | None = None
    """How it came to be. `Node` lists the ways."""
    source: str | None = None
    """The name of the template or snapshot that its line was last created from."""
    base_id: str | None = None
    """The named snapshot that it last equalled. That may have been deleted since."""
    key_id: str | None = None
    run: str | None = None

    @property
    def end(self) -> End:
        return End(self.end_code or End.UNKNOWN)

    @property
    def in_transit(self) -> bool:
        """Ramet has paused it, or is doing so, and will resume it unasked. For its owner it runs."""
        return self.end_code in IN_TRANSIT and self.state != State.ENDED

    @property
    def is_at_checkpoint(self) -> bool:
        """For one that is paused or resuming: it was taken back, and has not run since."""
        return self.checkpoint_id is not None and self.checkpoint_id == self.snapshot_id

    @property
    def shown_as(self) -> str:
        return "running" if self.in_transit else SHOWN_AS[self.state]

    @property
    def resources(self) -> Resources:
        return Resources(cpu_count=self.cpu_count, memory_mb=self.memory_mb, disk_mb=self.disk_mb)
