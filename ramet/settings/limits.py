"""The limits of the REST API."""

from pydantic import BaseModel


class LimitSettings(BaseModel):
    pass
