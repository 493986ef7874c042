"""Where images come from, and how large they may be."""

from pydantic import BaseModel


class ImageSettings(BaseModel):
    pass
