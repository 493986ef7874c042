"""Samples as they are taken, and the report that they make."""

import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, FiniteFloat, ValidationError
from rich import box
from rich.console import Console
from rich.table import Table

from ramet.cli.bench.phases import MeanPhases
from ramet.cli.bench.targets import Target, targets_for
from ramet.cli.bench.titles import TITLES, unit_of
from ramet.errors import SetupError


class Measure(BaseModel):
    p50: FiniteFloat
    p99: FiniteFloat
    samples: list[FiniteFloat]


class Verdict(BaseModel):
    title: str
    measure: str
    over: str | None
    at_most: float | None
    at_least: float | None
    at: str = "p50"
    value: float
    met: bool

    @property
    def row(self) -> tuple[str, ...]:
        wanted = f"at most {self.at_most:g}" if self.at_most else f"at least {self.at_least or 0:g}"
        return self.title, self.at, f"{self.value:.2f}", wanted, "met" if self.met else "MISSED"


class Report(BaseModel):
    ramet_bench: Literal[1]
    machine: dict[str, object]
    measures: dict[str, Measure]
    targets: list[Verdict]
    phases: dict[str, MeanPhases] = {}
    unmeasured: dict[str, str] = {}
    """Parts that gave no result, or only some, each with the cause."""

    def print_tables(self) -> None:
        measures = Table("Measure", "p50", "p99", "Samples", box=box.SIMPLE_HEAD)
        for name, measure in self.measures.items():
            figures = (f"{value:.1f} {unit_of(name)}" for value in (measure.p50, measure.p99))
            measures.add_row(TITLES[name], *figures, str(len(measure.samples)))
        targets = Table("Target", "At", "Measured", "Wanted", "", box=box.SIMPLE_HEAD)
        for verdict in self.targets:
            targets.add_row(*verdict.row)
        machine = "\n".join(f"{name}: {value}" for name, value in self.machine.items())
        console = Console(highlight=False, markup=False)
        console.print(machine, measures, *([targets] if self.targets else []))
        for part, cause in self.unmeasured.items():
            console.print(f"Not measured: {part}. {cause}")


def load(path: Path) -> Report:
    try:
        return Report.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (UnicodeError, json.JSONDecodeError) as error:
        raise SetupError(f"{path} is not JSON: {error}.") from None
    except ValidationError as invalid:
        first = invalid.errors()[0]
        problem = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
        raise SetupError(f"{path} is not the JSON of a `ramet bench` that this release reads: {problem}.") from None


def _summary(name: str, samples: list[float]) -> Measure:
    """p99 is by nearest rank, so with under 100 samples it is the worst of them, which for a rate is the lowest."""
    ordered = sorted(samples, reverse="_per_" in name or name == "returned_percent")
    return Measure(p50=statistics.median(samples), p99=ordered[math.ceil(0.99 * len(ordered)) - 1], samples=samples)


def _judge(target: Target, measures: dict[str, Measure]) -> Verdict:
    value = getattr(measures[target.measure], target.at)
    value /= getattr(measures[target.over], target.at) if target.over else 1
    met = (target.at_least or -math.inf) <= value <= (target.at_most or math.inf)
    return Verdict(**vars(target), value=value, met=met)


class Results:
    def __init__(self, engine: str | None) -> None:
        self.machine: dict[str, object] = {}
        self.phases: dict[str, MeanPhases] = {}
        self.unmeasured: dict[str, str] = {}
        self._targets = targets_for(engine)
        self._samples: dict[str, list[float]] = defaultdict(list)

    def add(self, measure: str, value: float) -> None:
        """Times are given in seconds."""
        assert measure in TITLES
        self._samples[measure].append(value * 1000 if measure.endswith("_ms") else value)

    def report(self) -> Report:
        measures = {name: _summary(name, self._samples[name]) for name in TITLES if name in self._samples}
        return Report(
            ramet_bench=1,
            machine=self.machine,
            measures=measures,
            targets=[
                _judge(each, measures) for each in self._targets if {each.measure, each.over} <= {*measures, None}
            ],
            phases=self.phases,
            unmeasured=self.unmeasured,
        )
