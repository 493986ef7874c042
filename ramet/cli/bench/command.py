"""`ramet bench` and its flags."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from ramet.cli.bench.groups import OF_A_CLUSTER, OF_ANY_SERVICE, OF_ONE_HOST, Group
from ramet.cli.settings import settings_with_warnings
from ramet.errors import SetupError

_ELSEWHERE = "Another service"


def bench(
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    output: Annotated[Path | None, typer.Option(help="A directory for results.json and report.html.")] = None,
    compare: Annotated[
        list[Path] | None, typer.Option(help="Another run's results.json, to plot beside this one. May be repeated.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Samples of each quick measure.")] = 30,
    crowd: Annotated[
        int, typer.Option(min=2, max=1000, help="Sandboxes held at once, forks in a line, and rollouts.")
    ] = 100,
    only: Annotated[list[Group] | None, typer.Option(help="Measure only this. May be repeated.")] = None,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Measure a cluster's parts, on the configured PostgreSQL and store.")
    ] = False,
    address_pool: Annotated[str, typer.Option(help="A private range that the host does not use.")] = "10.214.0.0/20",
    url: Annotated[
        str | None, typer.Option(help="Its API. The key is taken from E2B_API_KEY.", rich_help_panel=_ELSEWHERE)
    ] = None,
    sandbox_url: Annotated[
        str | None, typer.Option(help="Where its sandboxes are, if not at --url.", rich_help_panel=_ELSEWHERE)
    ] = None,
    domain: Annotated[
        str | None, typer.Option(help="Or the domain under which each has a name.", rich_help_panel=_ELSEWHERE)
    ] = None,
    template: Annotated[
        str | None, typer.Option(help="One with bash and python3. By default, base.", rich_help_panel=_ELSEWHERE)
    ] = None,
) -> None:
    """Measure speed and memory through the SDK: of a Ramet of its own beside the bare engine, or of any E2B service."""
    from ramet.cli.bench import run
    from ramet.cli.bench.elsewhere import Elsewhere
    from ramet.cli.bench.session import Scale

    for number in (signal.SIGTERM, signal.SIGHUP):  # Or its services and their VMs would be left running.
        signal.signal(number, signal.default_int_handler)
    groups = {*(only or ()), *(OF_A_CLUSTER if cluster else ())}
    scale, where = Scale(rounds, crowd), run.Output(json, output, compare or ())
    if url is not None:
        run.bench_elsewhere(
            Elsewhere(url, sandbox_url, domain, template or "base"), scale, groups or OF_ANY_SERVICE, where
        )
    elif sandbox_url or domain or template:
        raise SetupError("--sandbox-url, --domain and --template describe the service at --url. Give that too.")
    else:
        run.bench(settings_with_warnings(), scale, groups or OF_ONE_HOST, address_pool, where)
