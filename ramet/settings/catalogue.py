"""How the control plane queues builds and takes uploads."""

from pydantic import BaseModel


class CatalogueSettings(BaseModel):
    pass
