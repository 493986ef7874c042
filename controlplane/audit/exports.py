"""The audit trail as CSV and as JSON Lines."""

import csv
import io
import json
import shlex
from collections.abc import Iterable

from ramet.audit_wire import Event
from ramet.plain_text import visible

_OWN = tuple(name for name in Event.model_fields if name != "detail")
_DETAILS = ("command", "user", "exit_code", "path", "bytes", "destination", "reward", "stdout", "stderr")
# Without the mark, Excel and Power BI read the file in the machine's own code page.
CSV_HEAD = ("\ufeff" + ",".join((*_OWN, *_DETAILS, "detail")) + "\r\n").encode()
# A spreadsheet takes these for the start of a formula, also in their full-width forms and after white space.
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = visible(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA) else text


def _row(event: Event) -> list[object]:
    own, rest = event.model_dump(mode="json"), dict(event.detail)
    own["at"] = f"{event.at:%Y-%m-%dT%H:%M:%S.%fZ}"
    if argv := rest.pop("argv", None):
        rest["command"] = shlex.join(argv)
    cells = [*(own[name] for name in _OWN), *(rest.pop(name, None) for name in _DETAILS)]
    return [*map(_cell, cells), json.dumps(rest)]


def as_csv(events: Iterable[Event]) -> bytes:
    """Text is always quoted, so that a reader who splits at semicolons still finds no cell's start inside it."""
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_row, events))
    return out.getvalue().encode()


def as_json_lines(events: Iterable[Event]) -> bytes:
    """In ASCII, which leaves nothing for a terminal to act on."""
    return "".join(f"{json.dumps(event.model_dump(mode='json'))}\n" for event in events).encode()
