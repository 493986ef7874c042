"""A report as one HTML file with plots, which needs no script and loads nothing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from ramet.cli.bench.report import Report
from ramet.cli.bench.titles import TITLES, unit_of

_COLOURS = ("#1b7f5c", "#d9822b", "#4666c9", "#a8459b")
_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; max-width: 68em; margin: 2em auto; padding: 0 1em; color: #1c2321 }
table { border-collapse: collapse; margin: .6em 0 1.4em }
td, th { padding: .15em .9em .15em 0; text-align: left; vertical-align: middle }
th { border-bottom: 1px solid #bbb }
.plot { width: 100%; table-layout: fixed }
.plot td:first-child { width: 36% } .plot td:last-child { width: 23%; font-variant-numeric: tabular-nums }
svg { width: 100%; height: 18px; display: block; overflow: visible; border-left: 1px solid #888 }
.missed { color: #b3261e; font-weight: 600 } .indented { padding-left: 1.2em }
"""


@dataclass(frozen=True)
class _Bar:
    title: str
    length: float
    dots: Sequence[float]
    figures: str
    colour: str


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        return f"<td{' class=missed' if value == 'MISSED' else ''}>{escape(str(value))}"

    heading = "".join(f"<th>{escape(title)}" for title in head)
    return f"<table><tr>{heading}{''.join('<tr>' + ''.join(map(cell, row)) for row in rows)}</table>"


def _plot(bars: Sequence[_Bar]) -> str:
    """All on one scale, from zero."""
    longest = max(0, *(value for bar in bars for value in (bar.length, *bar.dots))) or 1

    def share(value: float) -> str:
        return f"{100 * max(0, value) / longest:.2f}%"

    rows = (
        f"<tr><td{' class=indented' if bar.title.startswith(' ') else ''}>{escape(bar.title)}"
        f'<td><svg role="img" aria-label="{escape(bar.figures)}" fill="{bar.colour}">'
        f'<rect y="2" height="14" width="{share(bar.length)}" opacity=".3"/>'
        + "".join(f'<circle cy="9" r="2.5" cx="{share(dot)}" opacity=".6"/>' for dot in bar.dots)
        + f"</svg><td>{escape(bar.figures)}"
        for bar in bars
    )
    return f"<table class=plot>{''.join(rows)}</table>"


def _families() -> Iterator[list[str]]:
    family: list[str] = []
    for name, title in TITLES.items():
        if family and not title.startswith(" "):
            yield family
            family = []
        family.append(name)
    yield family


def _measures(reports: Mapping[str, Report]) -> Iterator[str]:
    for family in _families():
        bars = [
            _Bar(
                TITLES[name] + (f" ({run})" if len(reports) > 1 else ""),
                measure.p50,
                measure.samples,
                f"{measure.p50:,.1f} {unit_of(name)}"
                + (f", p99 {measure.p99:,.1f}" if len(measure.samples) > 1 else ""),
                _COLOURS[number % len(_COLOURS)],
            )
            for name in family
            for number, (run, report) in enumerate(reports.items())
            if (measure := report.measures.get(name))
        ]
        if bars:
            yield _plot(bars)


def _phases(report: Report) -> Iterator[str]:
    for part, operations in report.phases.items():
        if not operations:
            continue
        yield f"<details><summary>{escape(part)}</summary>"
        for operation, phases in operations.items():
            bars = [_Bar(f"  {phase}", ms, (), f"{ms:,.1f} ms", _COLOURS[0]) for phase, ms in phases.items()]
            whole = sum(phases.values())
            yield _plot([_Bar(operation, whole, (), f"{whole:,.1f} ms", _COLOURS[2]), *bars])
        yield "</details>"


def _body(reports: Mapping[str, Report]) -> Iterator[str]:
    yield "<h1>Sandbox benchmark</h1>"
    for run, report in reports.items():
        yield _table((run, ""), report.machine.items())
        if report.unmeasured:
            yield _table(("Not measured", "Cause"), report.unmeasured.items())
    own = next(iter(reports.values()))
    if own.targets:
        yield "<h2>Targets</h2>"
        yield _table(("Target", "At", "Measured", "Wanted", ""), (verdict.row for verdict in own.targets))
    yield "<h2>Measures</h2><p>A bar is the median, and each dot is a sample.</p>"
    yield from _measures(reports)
    if any(own.phases.values()):
        yield "<h2>Where the time went</h2><p>The mean time of each phase, from the services' metrics.</p>"
        yield from _phases(own)


def render(reports: Mapping[str, Report]) -> str:
    """By their names. The targets and the phases are the first one's."""
    head = (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Sandbox benchmark</title><style>{_STYLE}</style>'
    )
    return "\n".join([head, *_body(reports), ""])
