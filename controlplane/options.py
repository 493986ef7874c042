"""What a sandbox is given at its creation, keeps through pauses, and passes on to its forks."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    model_config = ConfigDict(frozen=True)

    pause_on_timeout: bool = False
    pause_keeps_memory: bool = True
    resume_on_traffic: bool = False
    timeout_s: int = 0
    """Its first timeout, which it gets again when traffic resumes it."""
    retention_s: int | None = None
    """How long it is kept once paused. None is for ever."""
    checkpoint_s: int | None = None
    """How often it is captured, so that it can go on elsewhere if its host is lost."""
    group_keep_s: int | None = None
    """For a group: how long it is kept after the timeout of its last fork."""

    public_traffic: bool = True
    """If not, every port but the sandbox protocol's needs the traffic token."""
    expose_localhost: bool = True
    mask_host: str | None = None
    https_ports: tuple[int, ...] = ()
