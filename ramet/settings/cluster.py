"""How hosts join control planes, and how long each waits for the other."""

from pathlib import Path

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from ramet.settings.words import Words


class ClusterSettings(BaseModel):
    join_token_file: Path | None = None
    join_url: Words = ()
    host_id: str | None = None
    agent_bind: str = "127.0.0.1"
    agent_address: str | None = None

    host_certificate_days: float = Field(default=30, gt=0, le=3650)
    host_silent_s: float = Field(default=15, ge=3)
    host_call_timeout_s: float = Field(default=900, gt=0)
    replica_silent_s: float = Field(default=10, ge=3)
    poll_interval_s: float = Field(default=1, gt=0, le=60)
    move_wait_s: float = Field(default=120, ge=0)
    max_routes: int = Field(default=100_000, ge=1)

    @field_validator("poll_interval_s")
    @classmethod
    def _well_within_silence(cls, interval_s: float, info: ValidationInfo) -> float:
        for name in ("host_silent_s", "replica_silent_s"):
            if name in info.data and 3 * interval_s > info.data[name]:
                raise ValueError(f"must be at most a third of RAMET_{name.upper()}, which is {info.data[name]:g}")
        return interval_s
