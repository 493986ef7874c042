"""The limits of E2B's sandbox protocol."""

from pydantic import BaseModel


class ProtocolSettings(BaseModel):
    pass
