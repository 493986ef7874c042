"""How many sandboxes a host takes, how many processes carry their traffic, and when it takes memory back from them."""

from pydantic import BaseModel, Field


class DensitySettings(BaseModel):
    max_sandboxes: int = Field(default=1000, ge=1)
    agent_workers: int | None = Field(default=None, ge=0, le=256)
    memory_overcommit: float = Field(default=8, gt=0)
    memory_reserve_mb: int | None = Field(default=None, ge=0)
    sandbox_cache_mb: int = Field(default=64, ge=0)
    trim_after_idle_s: float = Field(default=60, ge=0)
    set_aside_after_idle_s: float = Field(default=30, ge=1)
