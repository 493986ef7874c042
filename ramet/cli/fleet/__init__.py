"""`ramet fleet`: operations on many machines at once, over SSH, from the Ansible inventory that provisioned them."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ramet.cli.output import AsJson
from ramet.errors import SetupError

if TYPE_CHECKING:
    from ramet.cli.fleet.parallel import Fleet

app = typer.Typer(help="Work on the machines of an Ansible inventory, over SSH.", no_args_is_help=True)

Inventory = Annotated[
    list[str] | None,
    typer.Option("--inventory", "-i", metavar="PATH", help="May be repeated. The default is ANSIBLE_INVENTORY."),
]
Limit = Annotated[str, typer.Option("--limit", "-l", metavar="PATTERN", help="Only these hosts, as Ansible reads it.")]
Vault = Annotated[Path | None, typer.Option("--vault-password-file", help="For an inventory with encrypted parts.")]
Forks = Annotated[int, typer.Option("--forks", "-f", min=1, max=256, help="How many hosts at a time.")]
Timeout = Annotated[int, typer.Option(min=0, metavar="SECONDS", help="For the work on each host. 0 is no limit.")]
Since = Annotated[str, typer.Option(help="As journalctl reads it, in each host's time zone: -30m, today, 09:15.")]
Lines = Annotated[int, typer.Option("--lines", "-n", min=1, help="At most the last so many of each host.")]

FORKS = 20


def _fleet(inventory: list[str] | None, limit: str, vault: Path | None, forks: int, timeout_s: int) -> "Fleet":
    if missing := [name for name in ("ansible", "fabric") if not find_spec(name)]:
        raise SetupError(f"`ramet fleet` needs {' and '.join(missing)}. Install Ramet's extra `fleet`: ramet[fleet]")
    warnings.filterwarnings("ignore", "DSA is deprecated", module="ansible")
    from ramet.cli.fleet.inventory import load
    from ramet.cli.fleet.parallel import Fleet

    return Fleet(*load(inventory or [], limit, vault), forks=forks, timeout_s=timeout_s)


@app.command()
def status(
    inventory: Inventory = None,
    limit: Limit = "all",
    as_json: AsJson = False,
    timeout: Timeout = 120,
    forks: Forks = FORKS,
    vault: Vault = None,
) -> None:
    """Print each host's release, load and services, and what the cluster makes of it."""
    fleet = _fleet(inventory, limit, vault, forks, timeout)
    from ramet.cli.fleet.status import show_status

    raise typer.Exit(show_status(fleet, as_json))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="A line for sh, or a program and its arguments.")],
    inventory: Inventory = None,
    limit: Limit = "all",
    sudo: Annotated[bool, typer.Option("--sudo", help="Run it as root.")] = False,
    as_json: AsJson = False,
    timeout: Timeout = 0,
    forks: Forks = FORKS,
    vault: Vault = None,
) -> None:
    """Run a command on each host, and print its output under the host's name. Options go before the command."""
    fleet = _fleet(inventory, limit, vault, forks, timeout)
    from ramet.cli.fleet.running import run_everywhere

    raise typer.Exit(run_everywhere(fleet, command, sudo, as_json))


@app.command()
def logs(
    inventory: Inventory = None,
    limit: Limit = "all",
    unit: Annotated[list[str] | None, typer.Option("--unit", "-u", help="The default is Ramet's own.")] = None,
    since: Since = "-1h",
    lines: Lines = 200,
    grep: Annotated[str | None, typer.Option(metavar="REGEX", help="Such as a sandbox's or a request's id.")] = None,
    as_json: AsJson = False,
    timeout: Timeout = 120,
    forks: Forks = FORKS,
    vault: Vault = None,
) -> None:
    """Print the hosts' journals as one, in order of time."""
    fleet = _fleet(inventory, limit, vault, forks, timeout)
    from ramet.cli.fleet.logs import show_logs

    raise typer.Exit(show_logs(fleet, unit or [], since, lines, grep, as_json))


@app.command()
def drain(
    pattern: Annotated[str, typer.Argument(help="Which sandbox hosts, as Ansible reads it.")],
    inventory: Inventory = None,
    undo: Annotated[bool, typer.Option("--undo", help="End the drain: the hosts take sandboxes again.")] = False,
    every_host: Annotated[bool, typer.Option("--every-host", help="Go on though no sandbox host is left.")] = False,
    patience: Annotated[int, typer.Option(min=0, metavar="SECONDS", help="For a drain that is held up.")] = 30,
    as_json: AsJson = False,
    forks: Forks = FORKS,
    vault: Vault = None,
) -> None:
    """Move these hosts' sandboxes to the others, and wait until they may be switched off."""
    fleet = _fleet(inventory, pattern, vault, forks, timeout_s=0)
    from ramet.cli.fleet.draining import drain_hosts

    raise typer.Exit(drain_hosts(fleet, undo, every_host, patience, as_json))


@app.command()
def bundle(
    inventory: Inventory = None,
    limit: Limit = "all",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: ramet-bundle-TIME.tar.gz")] = None,
    since: Since = "-24h",
    lines: Lines = 20000,
    timeout: Timeout = 600,
    forks: Forks = FORKS,
    vault: Vault = None,
) -> None:
    """Gather the hosts' logs, settings and state into one archive, with their secrets struck out."""
    fleet = _fleet(inventory, limit, vault, forks, timeout)
    from ramet.cli.fleet.bundle import write_bundle

    raise typer.Exit(write_bundle(fleet, output, since, lines))
