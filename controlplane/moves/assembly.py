"""Puts the parts of drains, checkpoints and relief together, and keeps them going."""

from contextlib import suppress

from controlplane.db.database import DatabaseUnavailable
from controlplane.moves.arrivals import Arrivals
from controlplane.moves.drains import Drains
from controlplane.moves.keeper import Keeper
from controlplane.moves.relief import Relief
from controlplane.moves.room import Room
from controlplane.plane import Plane


class Moves:
    def __init__(self, plane: Plane) -> None:
        room, self._arrivals = Room(plane), Arrivals(plane)
        self._keeper, self._drains = Keeper(plane, room, self._arrivals), Drains(plane, room, self._arrivals)

    async def step(self) -> None:
        """Starts what is due, and waits for none of it."""
        with suppress(DatabaseUnavailable):
            await self._keeper.step()
            await self._arrivals.step()
            self._drains.step()


def install(plane: Plane) -> None:
    settings = plane.settings
    interval_s = min(settings.poll_interval_s, settings.lease_s / 10, settings.min_checkpoint_s)
    plane.background.repeat("moving sandboxes", interval_s, Moves(plane).step)
    plane.fleet.on_report.append(Relief(plane).note)
