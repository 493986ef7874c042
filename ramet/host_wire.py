"""The messages of the operator's routes for hosts. Times are microseconds since the Unix epoch."""

from pydantic import BaseModel, ConfigDict, Field

from ramet.wire import Message

HOSTS_PATH = "/admin/v1/hosts"


class HostView(Message):
    id: str
    state: str
    reason: str | None
    leaving: str | None
    answers: bool
    seen_at: int | None
    address: str | None
    port: int | None
    watcher_id: str | None
    sandboxes: int
    booked_mb: int
    promisable_mb: int | None
    host_class: str | None
    release: str | None = None
    memory_mb: int | None = None
    spare_mb: int | None = None
    """What is really free, beyond its reserve."""
    cpu_count: int | None = None
    idle_cpus: float | None = None


class Cordon(BaseModel):
    model_config = ConfigDict(extra="forbid")

    reason: str = Field(default="the operator cordoned it", max_length=500, pattern=r"^[^\x00-\x1f]+$")


class Losses(Message):
    """What goes with a host."""

    running: list[str]
    paused: list[str]
    """Those whose pause is not known to be in the store."""
    templates: list[str]
    """Likewise."""
    checkpointed: list[str]
    """These can come back on other hosts. Until they have, the host cannot be removed."""
