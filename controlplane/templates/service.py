"""What the REST API asks of templates."""

from controlplane.plane import Plane


class Templates:
    def __init__(self, plane: Plane) -> None:
        self._plane = plane

    async def on_first_use(self, team_id: str, text: str) -> str:
        """For a create whose template is not in the catalogue. If `text` is an image, returns its template's name."""
        return text
