"""How a Ramet's operations spent their time, from its metrics."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Self

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from ramet.telemetry.phases import REST

SCRAPE_TIMEOUT_S = 600

MeanPhases = dict[str, dict[str, float]]
"""For each operation, the milliseconds that each phase took on average."""


def scrape(monitor_port: int) -> list[Sample]:
    text = httpx.get(f"http://127.0.0.1:{monitor_port}/metrics", trust_env=False, timeout=SCRAPE_TIMEOUT_S).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


class Phases:
    def __init__(self, monitor_ports: Iterable[int]) -> None:
        self._seconds, self._counts = defaultdict[tuple[str, str], float](float), defaultdict[str, float](float)
        for port in monitor_ports:
            for sample in scrape(port):
                if sample.name.startswith("ramet_phase_seconds"):
                    operation, phase = (
                        f"{sample.labels['service']} {sample.labels['operation']}",
                        sample.labels["phase"],
                    )
                    if sample.name.endswith("_sum"):
                        self._seconds[operation, phase] = sample.value
                    elif sample.name.endswith("_count") and phase == REST:  # Every operation has that one.
                        self._counts[operation] = sample.value

    def since(self, before: Self) -> MeanPhases:
        means: MeanPhases = {}
        for (operation, phase), seconds in self._seconds.items():
            count = self._counts[operation] - before._counts[operation]
            if count and (spent_s := seconds - before._seconds[operation, phase]):
                means.setdefault(operation, {})[phase] = round(1000 * spent_s / count, 2)
        return means
