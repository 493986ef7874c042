"""`ramet teams`: the operator's commands for teams, their quotas and their keys."""

import json
import re
import time
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

import typer

from ramet.cli.output import AsJson, print_table
from ramet.config import load_settings
from ramet.errors import InvalidRequest
from ramet.progress import console

app = typer.Typer(help="Create teams, and manage their quotas and keys. It needs the admin key.", no_args_is_help=True)
keys = typer.Typer(help="Create, list, rotate and revoke a team's API keys.", no_args_is_help=True)
app.add_typer(keys, name="keys")

Team = Annotated[str, typer.Argument(metavar="TEAM")]
OwnTeam = Annotated[str, typer.Argument(metavar="[TEAM]")]
KeyId = Annotated[str, typer.Argument(metavar="KEY_ID", help="As `ramet teams keys list` shows it.")]
Sandboxes = Annotated[str | None, typer.Option(metavar="N|none", help="The most that may run at once.")]
MemoryMb = Annotated[str | None, typer.Option(metavar="N|none", help="The most that running sandboxes may have.")]
Cpus = Annotated[str | None, typer.Option(metavar="N|none", help="The most that running sandboxes may have.")]
Snapshots = Annotated[str | None, typer.Option(metavar="N|none", help="The most snapshots and paused sandboxes.")]

DEFAULT_TEAM = "default"
_COLUMNS = {"sandboxes": "SANDBOXES", "memory_mb": "MEMORY MB", "cpu_count": "CPUS", "snapshots": "SNAPSHOTS"}


def _call(method: str, *path: str, body: object = None) -> Any:
    from ramet.cli.api_client import AdminClient
    from ramet.team_wire import TEAMS_PATH

    url = "/".join((TEAMS_PATH, *(quote(part, safe="") for part in path)))
    response = AdminClient(load_settings()).call(method, url, json=body)
    return response.json() if response.content else None


def quotas_of(*given: str | None) -> dict[str, int | None]:
    for value in given:
        if value is not None and not re.fullmatch("none|[0-9]{1,15}", value):
            raise InvalidRequest(f"A quota is a whole number, or `none` for no limit. {value!r} is neither.")
    named = zip(_COLUMNS, given, strict=True)
    return {f"max_{name}": None if value == "none" else int(value) for name, value in named if value is not None}


def _print_teams(teams: list[Any]) -> None:
    def cell(team: Any, name: str) -> str:
        most = team["quotas"][f"max_{name}"]
        return str(team["usage"][name]) + ("" if most is None else f" of {most}")

    print_table([["TEAM", *_COLUMNS.values()], *([team["id"], *(cell(team, n) for n in _COLUMNS)] for team in teams)])


def _print_key(issued: Any, as_json: bool) -> None:
    """Only the key goes to standard output, for a script to take."""
    if not as_json:
        console.print(f"The key {issued['id']} of the team {issued['team_id']} is shown only this once:")
    print(json.dumps(issued) if as_json else issued["key"])


def _moment(microseconds: int) -> str:
    return f"{datetime.fromtimestamp(microseconds / 1e6, UTC):%Y-%m-%dT%H:%M:%SZ}"


@app.command()
def create(
    team: Annotated[str, typer.Argument(metavar="TEAM", help="Lowercase letters, digits and -, a letter first.")],
    sandboxes: Sandboxes = None,
    memory_mb: MemoryMb = None,
    cpus: Cpus = None,
    snapshots: Snapshots = None,
    as_json: AsJson = False,
) -> None:
    """Create a team, and print its first key."""
    _print_key(_call("POST", body={"id": team, "quotas": quotas_of(sandboxes, memory_mb, cpus, snapshots)}), as_json)


@app.command("ls", hidden=True)
@app.command("list")
def list_teams(as_json: AsJson = False) -> None:
    """Print the teams, with what each uses of its quotas."""
    teams = _call("GET")
    if as_json:
        print(*map(json.dumps, teams), sep="\n")
    else:
        _print_teams(teams)


@app.command()
def quota(
    team: Team, sandboxes: Sandboxes = None, memory_mb: MemoryMb = None, cpus: Cpus = None, snapshots: Snapshots = None
) -> None:
    """Change the quotas that are given, and print them all. What a team already has is left alone."""
    _print_teams([_call("PATCH", team, "quotas", body=quotas_of(sandboxes, memory_mb, cpus, snapshots))])


@keys.command("create")
def create_key(
    team: OwnTeam = DEFAULT_TEAM,
    name: Annotated[str, typer.Option(help="What it is for.")] = "",
    as_json: AsJson = False,
) -> None:
    """Print a new key. The team's others go on working."""
    _print_key(_call("POST", team, "keys", body={"name": name}), as_json)


@keys.command("ls", hidden=True)
@keys.command("list")
def list_keys(team: OwnTeam = DEFAULT_TEAM, as_json: AsJson = False) -> None:
    """Print the ids of a team's keys, the oldest first."""

    def state(ends: int | None) -> str:
        return "works" if ends is None else f"{'works until' if ends / 1e6 > time.time() else 'ended'} {_moment(ends)}"

    found = _call("GET", team, "keys")
    if as_json:
        print(*map(json.dumps, found), sep="\n")
    else:
        rows = ([key["id"], _moment(key["created_at"]), state(key["expires_at"]), key["name"]] for key in found)
        print_table([["ID", "CREATED", "STATE", "NAME"], *rows])


@keys.command()
def rotate(
    team: Team,
    key_id: KeyId,
    overlap_s: Annotated[int | None, typer.Option(min=0, help="How long the old key works. Default: an hour.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a new key in place of an old one."""
    body = {} if overlap_s is None else {"overlap_s": overlap_s}
    _print_key(_call("POST", team, "keys", key_id, "rotate", body=body), as_json)


@keys.command()
def revoke(team: Team, key_id: KeyId) -> None:
    """End a key, on every control plane within RAMET_KEY_CACHE_S. The team's sandboxes run on."""
    _call("DELETE", team, "keys", key_id)
