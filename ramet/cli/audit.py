"""`ramet logs`, `ramet audit` and `ramet dashboard`: seeing what has happened."""

import shlex
import sys
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated
from urllib.parse import urlencode

import typer

from ramet.audit_wire import EVENTS_PATH, Event
from ramet.cli import output
from ramet.cli.arguments import OfRun, OfSandbox, SandboxId, api, seconds
from ramet.cli.output import AsJson
from ramet.config import load_settings
from ramet.plain_text import visible
from ramet.progress import console
from ramet.remote.paths import path_of

app = typer.Typer()

DEFAULT_LAST = 100
_OUTPUTS = ("stdout", "stderr")
_UNSHOWN = (*_OUTPUTS, "stdout_bytes", "stderr_bytes", "argv")

Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on printing what happens, until Ctrl-C.")]
Last = Annotated[int | None, typer.Option("--last", "-n", min=0, help="Begin with this many of the latest.")]
When = Annotated[
    str | None, typer.Option(metavar="WHEN", help="So long ago, such as 2h, or a date and time in ISO 8601.")
]


def _moment(text: str | None) -> str | None:
    if text is None:
        return None
    try:
        return (datetime.now(UTC) - timedelta(seconds=seconds(text))).isoformat()
    except (typer.BadParameter, OverflowError):
        try:
            return datetime.fromisoformat(text).astimezone().isoformat()
        except ValueError:
            raise typer.BadParameter(f"{text!r} is neither a time such as 2h, nor a date such as 2026-12-25.") from None


def _summary(event: Event) -> str:
    argv = event.detail.get("argv") or []
    line = argv[3] if len(argv) == 4 and argv[1:3] == ["-l", "-c"] else shlex.join(argv)
    facts = [
        f"{name}={value}"
        for name, value in event.detail.items()
        if name not in _UNSHOWN and value not in (None, [], {})
    ]
    took = [] if event.duration_ms is None else [f"{event.duration_ms:.0f}ms"]
    return visible(" ".join([*([f"$ {line} "] if argv else []), *facts, *took]))


def _print(events: Iterable[Event], as_json: bool, *, of_one: bool) -> None:
    if as_json:
        return output.print_json(event.model_dump(mode="json") for event in events)
    for event in events:
        whose = "" if of_one else f"{event.sandbox_id or event.run or '':<20}  "
        print(f"{event.at.astimezone():%Y-%m-%d %H:%M:%S}  {whose}{event.kind:<17}  {_summary(event)}".rstrip())
        for name, mark in zip(_OUTPUTS, "|!", strict=True) if of_one else ():
            if text := event.detail.get(name):
                print(
                    *(f"    {mark} {visible(line.expandtabs())}" for line in text.removesuffix("\n").split("\n")),
                    sep="\n",
                )
        sys.stdout.flush()
    return None


@app.command()
def logs(sandbox: SandboxId, follow: Follow = False, last: Last = None, as_json: AsJson = False) -> None:
    """Print all that a sandbox has done, with its commands' output. It may have ended."""
    from ramet.remote import trail

    (client := api()).call("GET", path_of("sandboxes", sandbox))
    _print(trail.read(client, {"sandbox": sandbox}, follow=follow, last=last), as_json, of_one=True)


@app.command()
def audit(
    sandbox: OfSandbox = None,
    run: OfRun = None,
    root: Annotated[str | None, typer.Option(help="Only of the tree that began with this sandbox.")] = None,
    key: Annotated[str | None, typer.Option(help="Only of the API key with this id.")] = None,
    kind: Annotated[str | None, typer.Option(help="Such as command,connection_denied.")] = None,
    since: When = None,
    until: When = None,
    follow: Follow = False,
    last: Last = None,
    as_json: Annotated[bool, typer.Option("--json", help="Export all as JSON Lines.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Export all as CSV.")] = False,
) -> None:
    """Print the team's audit trail: the last 100 events, or all since a time."""
    from ramet.remote import trail

    wanted = {"sandbox": sandbox, "run": run, "root": root, "key": key, "kind": kind}
    wanted |= {"since": _moment(since), "until": _moment(until)}
    if as_csv and (as_json or follow or last is not None):
        raise typer.BadParameter("--csv exports all that matches. It does not go with --json, --follow or --last.")
    if as_csv or (as_json and not follow and last is None):
        with api().stream(f"{EVENTS_PATH}/export", format="csv" if as_csv else "jsonl", **wanted) as chunks:
            sys.stdout.buffer.writelines(chunks)
    else:
        last = DEFAULT_LAST if last is None and since is None else last
        _print(trail.read(api(), wanted, follow=follow, last=last), as_json, of_one=False)


@app.command()
def dashboard(
    admin: Annotated[bool, typer.Option("--admin", help="With the admin key too, which shows the hosts.")] = False,
) -> None:
    """Print a link that opens the dashboard, signed in."""
    (client := api()).call("GET", path_of("runs"), limit=1)
    keys = {"key": client.key} | ({"admin": client.endpoint.admin_key(load_settings())} if admin else {})
    console.print("This link holds your key. A browser sends that part to no server.")
    print(f"{client.endpoint.url}/dashboard/#{urlencode(keys)}")
