"""How a host runs template builds. docs/builds.md lists these."""

from pydantic import BaseModel, Field


class BuildSettings(BaseModel):
    concurrent_builds: int = Field(default=4, ge=1)
    concurrent_background_builds: int = Field(default=2, ge=1)
    max_queued_builds: int = Field(default=1000, ge=1)
    build_capacity_wait_s: float = Field(default=300, ge=0)
    build_step_timeout_s: float = Field(default=3600, gt=0)
    build_ready_timeout_s: float = Field(default=600, gt=0)
    build_log_kb: int = Field(default=2048, ge=1)
    build_envs_in_sandboxes: bool = True

    build_free_disk_mb: int = Field(default=4096, ge=0)
    build_cache_mb: int = Field(default=32_768, ge=0)
    build_cache_steps: int = Field(default=4096, ge=0)
    max_template_boots: int = Field(default=1000, ge=8)

    build_upload_team_mb: int = Field(default=65_536, ge=1)
    build_upload_expiry_s: float = Field(default=86_400, gt=0)
    build_copy_files: int = Field(default=1_000_000, ge=1)
