"""Tables for people and JSON for scripts. Nothing that a sandbox wrote reaches a terminal unescaped."""

import json
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from ramet.plain_text import visible

AsJson = Annotated[bool, typer.Option("--json", help="Print a JSON object on each line.")]

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [["-" if cell is None else visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def print_json(entries: Iterable[object]) -> None:
    for entry in entries:
        print(json.dumps(entry), flush=True)


def show(entries: Iterable[Any], as_json: bool, headings: str, cells: Callable[[Any], Sequence[object]]) -> None:
    if as_json:
        print_json(entries)
    else:
        print_table([headings.split(), *map(cells, entries)])


def span(seconds: float) -> str:
    """Its two largest units, as in 3h20m."""
    rest, parts = max(0, round(seconds)), list[str]()
    for unit, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def seconds_until(timestamp: str) -> float:
    return (datetime.fromisoformat(timestamp) - datetime.now(UTC)).total_seconds()


def age(timestamp: str) -> str:
    return span(-seconds_until(timestamp))


def number(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"


def pairs(values: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def tree(children: dict[str | None, list[Any]], key: Callable[[Any], str]) -> Iterable[tuple[str, Any]]:
    """Each entry in depth-first order, with the lines that lead to it. The roots are the children of None."""
    stack = [("", "", entry) for entry in reversed(children.get(None, []))]
    while stack:
        lead, below, entry = stack.pop()
        yield lead, entry
        for number, child in enumerate(reversed(children.get(key(entry), []))):
            stack.append((below + ("|- " if number else "`- "), below + ("|  " if number else "   "), child))
