"""The commands and their flags. Each imports what it needs when it runs, so that `ramet env` stays quick."""

import shlex
import sys
from typing import Annotated

import typer

from ramet import home
from ramet.cli import access, audit, fleet, hosts, runs, sandboxes, snapshots, teams, templates, upgrade
from ramet.cli.bench.command import bench
from ramet.cli.settings import settings_with_warnings
from ramet.errors import RametError, explain
from ramet.progress import complain

DAILY = "Daily work"

app = typer.Typer(
    help="A self-hosted microVM sandbox cloud that serves the E2B API.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for each in (*sandboxes.app.registered_commands, *access.app.registered_commands, *audit.app.registered_commands):
    each.rich_help_panel = DAILY
    app.registered_commands.append(each)
for name, group in {"snapshots": snapshots, "templates": templates, "runs": runs}.items():
    app.add_typer(group.app, name=name, rich_help_panel=DAILY)
app.add_typer(hosts.app, name="hosts")
app.add_typer(hosts.app, name="host", hidden=True)
app.add_typer(teams.keys, name="keys")
app.add_typer(teams.app, name="teams")
app.add_typer(fleet.app, name="fleet")
app.add_typer(upgrade.app, name="upgrade")


@app.command()
def up(port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default 4747; 0 picks one.")] = None) -> None:
    """Serve the E2B API in the foreground. Ctrl-C pauses what runs and stops."""
    from ramet.cli.up import up as serve

    settings = settings_with_warnings()
    serve(settings if port is None else settings.model_copy(update={"port": port}))


@app.command()
def hostagent() -> None:
    """Run this host's sandboxes for a control plane. They keep running when it stops."""
    from ramet.cli.hostagent import serve_host_agent

    serve_host_agent(settings_with_warnings())


@app.command()
def controlplane() -> None:
    """Serve the E2B API in front of `ramet hostagent`. Sandboxes keep running when it stops."""
    from ramet.cli.controlplane import serve_control_plane

    serve_control_plane(settings_with_warnings())


@app.command()
def layers() -> None:
    """Serve disk layers from the blob store to this host's overlaybd devices."""
    from ramet.cli.layers import serve_layers

    serve_layers(settings_with_warnings())


@app.command()
def env() -> None:
    """Print the export lines that point E2B's SDKs at this Ramet."""
    variables = home.client_environment(settings_with_warnings())
    if "E2B_API_URL" not in variables:  # Left over from another Ramet, they would win over the domain.
        print("unset", *home.URL_VARIABLES)
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")


@app.command()
def doctor() -> None:
    """Say what this machine has, what it lacks, and the command that fixes it."""
    from ramet.cli.doctor import examine

    raise typer.Exit(0 if examine(settings_with_warnings()) else 1)


@app.command()
def smoke(
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds to wait for a first host, and for each call.")
    ] = 300,
) -> None:
    """Create, use, fork, pause and resume a sandbox through the official SDK, and clean up."""
    from ramet.cli.smoke import smoke as test

    test(settings_with_warnings(), timeout)


@app.command()
def prepare() -> None:
    """Build the base template into the cache, which `ramet up` otherwise does on first use."""
    from ramet.cli.up import prepare as build

    build(settings_with_warnings())


app.command()(bench)


def run() -> None:
    try:
        app(prog_name="ramet")
    except (RametError, OSError) as error:
        complain(explain(error))
        sys.exit(1)
