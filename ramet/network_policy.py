"""What one sandbox may reach, in E2B's terms."""

from pydantic import BaseModel, ConfigDict


class NetworkPolicy(BaseModel):
    model_config = ConfigDict(frozen=True)

    allow_internet_access: bool | None = None
    allow_out: tuple[str, ...] = ()
    deny_out: tuple[str, ...] = ()
