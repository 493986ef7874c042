"""When each registry may next be asked for an import. A restart forgets this, at the cost of one early try."""

import time
from collections import defaultdict
from dataclasses import dataclass

from ramet.config import Settings
from ramet.image_names import registry_name

MAX_DOUBLINGS = 6
MAX_SETBACKS = 3


@dataclass
class _Lane:
    opens_at: float = 0
    why: str = ""
    paused_until: float = 0
    setbacks: int = 0
    """In a row."""


class Pace:
    def __init__(self, settings: Settings) -> None:
        self._pause_s = settings.import_pause_s
        rates = (word.split("=") for word in settings.imports_per_hour)
        self._gaps_s = {registry_name(registry): 3600 / int(count) for registry, count in rates}
        self._lanes = defaultdict[str, _Lane](_Lane)

    def closed(self) -> set[str]:
        return {name for name, lane in self._lanes.items() if lane.opens_at > time.monotonic()}

    def held_up(self, name: str) -> str | None:
        lane = self._lanes.get(name)
        wait_s = lane.opens_at - time.monotonic() if lane else 0
        return f"{name}: {lane.why}, next try in {wait_s:.0f} s" if lane and wait_s > 0 else None

    def _close(self, name: str, for_s: float, why: str) -> None:
        lane = self._lanes[name]
        if time.monotonic() + for_s > lane.opens_at:
            lane.opens_at, lane.why = time.monotonic() + for_s, why

    def started(self, name: str) -> None:
        if name in self._gaps_s:
            self._close(name, self._gaps_s[name], "RAMET_IMPORTS_PER_HOUR")

    def answered(self, name: str) -> None:
        if name in self._lanes:
            self._lanes[name].setbacks = 0

    def set_back(self, name: str, why: str, *, for_ever: bool) -> bool:
        """Pause the lane, twice as long each time. False once it seems dead, after which its imports fail in turn."""
        lane = self._lanes[name]
        if lane.paused_until > time.monotonic():  # Imports that ran side by side met the same trouble.
            return True
        if lane.setbacks >= MAX_SETBACKS and not for_ever:
            return False
        pause_s = self._pause_s * 2 ** min(lane.setbacks, MAX_DOUBLINGS)
        lane.setbacks, lane.paused_until = lane.setbacks + 1, time.monotonic() + pause_s
        self._close(name, pause_s, why)
        return True
