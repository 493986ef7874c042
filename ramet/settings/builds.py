"""How a host runs template builds."""

from pydantic import BaseModel


class BuildSettings(BaseModel):
    pass
