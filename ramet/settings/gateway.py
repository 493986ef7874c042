"""The names, certificates and limits of the way in to sandboxes."""

from pydantic import BaseModel


class GatewaySettings(BaseModel):
    pass
