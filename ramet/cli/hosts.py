"""`ramet host`: the operator's commands for hosts."""

import json
import sys
import time
from typing import Annotated, Any
from urllib.parse import quote

import typer

from ramet.cli.drain import drain
from ramet.cli.output import AsJson, print_table
from ramet.config import load_settings
from ramet.errors import Conflict, InvalidRequest
from ramet.progress import console

app = typer.Typer(help="List, cordon, drain and remove hosts. It needs the admin key.", no_args_is_help=True)

HostId = Annotated[str, typer.Argument(metavar="HOST", help="As `ramet host list` shows it.")]

_HEADINGS = ["HOST", "STATE", "SEEN", "SANDBOXES", "MEMORY MB", "RELEASE", "ADDRESS", "REASON"]
_LOSSES = {
    "running": "Running sandboxes, which end",
    "paused": "Paused sandboxes that are not in the store",
    "templates": "Templates and snapshots that are not in the store",
}


def call(method: str, *path: str, body: object = None) -> Any:
    from ramet.cli.api_client import AdminClient
    from ramet.host_wire import HOSTS_PATH

    url = "/".join((HOSTS_PATH, *(quote(part, safe="") for part in path)))
    response = AdminClient(load_settings()).call(method, url, json=body)
    return response.json() if response.content else None


def _cells(host: Any) -> list[str]:
    seen = f"{max(0, time.time() - host['seen_at'] / 1e6):.0f} s ago" if host["seen_at"] else "never"
    return [
        host["id"],
        host["state"] + (", leaving" if host["leaving"] else "") + ("" if host["answers"] else ", silent"),
        seen,
        str(host["sandboxes"]),
        f"{host['booked_mb']} of {host['promisable_mb'] or '?'}",
        host.get("release") or "?",
        f"{host['address']} port {host['port']}" if host["address"] else "",
        host["leaving"] or host["reason"] or "",
    ]


@app.command("ls", hidden=True)
@app.command("list")
def list_hosts(as_json: AsJson = False) -> None:
    """Print the hosts, with the state of each and what it runs."""
    hosts = call("GET")
    if as_json:
        sys.stdout.writelines(f"{json.dumps(host)}\n" for host in hosts)
    else:
        print_table([_HEADINGS, *map(_cells, hosts)])


@app.command()
def cordon(host: HostId, reason: Annotated[str | None, typer.Option(help="For `ramet host list`.")] = None) -> None:
    """Give a host no new sandboxes. It keeps those that it runs."""
    call("POST", host, "cordon", body={"reason": reason} if reason else {})
    console.print(f"Host {host} is cordoned.")


@app.command()
def uncordon(host: HostId) -> None:
    """Give a host new sandboxes again. This also ends a drain."""
    call("POST", host, "uncordon")
    console.print(f"Host {host} takes sandboxes.")


app.command()(drain)


def _print_losses(heading: str, losses: Any) -> None:
    print(heading if any(losses[kind] for kind in _LOSSES) else "Nothing is lost with it.")
    for kind, words in _LOSSES.items():
        if losses[kind]:
            print(f"{words} ({len(losses[kind])}):", *losses[kind], sep="\n  ")


@app.command()
def remove(host: HostId, yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False) -> None:
    """Give a host up for good, and free its id. What ran there ends as lost: to keep that, drain it first."""
    foreseen = call("GET", host, "losses")
    if waiting := foreseen["checkpointed"]:
        raise Conflict(
            f"Host {host} has sandboxes with checkpoints: {', '.join(waiting)}. Drain it or, if it is gone, wait until "
            "they have come back on other hosts."
        )
    _print_losses(f"This is lost with host {host}.", foreseen)
    if not yes and any(foreseen.values()):
        if not sys.stdin.isatty():
            raise InvalidRequest("Nothing was removed. To accept the loss, add --yes.")
        typer.confirm("Remove it?", abort=True)
    if (lost := call("DELETE", host)) != foreseen:
        _print_losses("That changed meanwhile, and this was lost.", lost)
    console.print(f"Host {host} is removed. If its agent runs on, it comes back, cordoned.")
