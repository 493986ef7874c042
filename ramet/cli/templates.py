"""`ramet templates`: its commands and their flags. Each imports what it needs when it runs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ramet.cli.output import AsJson
from ramet.cli.snapshots import remove
from ramet.config import load_settings
from ramet.errors import InvalidRequest

if TYPE_CHECKING:
    from ramet.cli.api_client import ApiClient
    from ramet.import_wire import Import

app = typer.Typer(help="Build, pull, list and delete templates.", no_args_is_help=True)

CpuCount = Annotated[int | None, typer.Option(min=1, help="Default: the server's RAMET_TEMPLATE_CPU_COUNT.")]
MemoryMb = Annotated[
    int | None, typer.Option(min=128, max=1 << 20, help="Default: the server's RAMET_TEMPLATE_MEMORY_MB.")
]
DockerConfig = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="Take logins from here, as from ~/.docker/config.json.")
]


def _api() -> "ApiClient":
    from ramet.cli.api_client import ApiClient

    return ApiClient(load_settings())


def _options(cpu_count: int | None, memory_mb: int | None, *, refresh: bool, live: bool) -> "Import":
    from ramet.import_wire import Import

    if memory_mb and memory_mb % 2:
        raise InvalidRequest("--memory-mb must be even.")
    return Import(entries=[], cpu_count=cpu_count, memory_mb=memory_mb, refresh=refresh, live=live)


@app.command("import")
def import_list(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="LIST",
            exists=True,
            dir_okay=False,
            allow_dash=True,
            help="On each line an image or an archive's path, and optionally a name. - reads standard input.",
        ),
    ],
    docker_config: DockerConfig = None,
    cpu_count: CpuCount = None,
    memory_mb: MemoryMb = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Also look up tags that were imported before.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Print the list as it is understood, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make a template of each image in a list, behind live work. Run it again to resume."""
    from ramet.cli import image_list, template_commands

    lines = image_list.parse(sys.stdin.buffer.read() if path == Path("-") else path.read_bytes(), path.parent)
    if check:
        print("\n".join(f"{line.source}\t{':'.join(line.target)}" for line in lines))
        return
    options = _options(cpu_count, memory_mb, refresh=refresh, live=False)
    raise typer.Exit(template_commands.import_list(_api(), lines, options, docker_config, as_json))


@app.command("add", hidden=True)
@app.command("pull")
def add(
    source: Annotated[str, typer.Argument(metavar="IMAGE", help="A reference, or the path of an image archive.")],
    name: Annotated[
        str | None, typer.Argument(help="NAME or NAME:TAG. By default it is made from the image's.")
    ] = None,
    docker_config: DockerConfig = None,
    cpu_count: CpuCount = None,
    memory_mb: MemoryMb = None,
) -> None:
    """Make a template of one image now, and show its build's log."""
    from ramet.cli import template_commands

    template_commands.add(_api(), source, name, _options(cpu_count, memory_mb, refresh=True, live=True), docker_config)


@app.command()
def build(
    name: Annotated[str, typer.Argument(help="NAME or NAME:TAG.")],
    context: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Where COPY finds its files.")] = Path(),
    file: Annotated[Path | None, typer.Option("--file", "-f", help="Default: Dockerfile in that directory.")] = None,
    cpu_count: CpuCount = None,
    memory_mb: MemoryMb = None,
    cache: Annotated[bool, typer.Option(help="Reuse the steps of earlier builds.")] = True,
) -> None:
    """Build a template from a Dockerfile, and show its log."""
    from ramet.cli import template_commands

    options = {"cpu_count": cpu_count, "memory_mb": memory_mb, "skip_cache": not cache}
    template_commands.build(_api(), name, context, file or context / "Dockerfile", **options)


app.command("rm")(remove)


@app.command()
def cancel() -> None:
    """Stop every import that is not done."""
    from ramet.cli import template_commands

    template_commands.cancel(_api())


@app.command("list", hidden=True)
@app.command("ls")
def list_templates(as_json: AsJson = False) -> None:
    """Print the templates, the newest first."""
    from ramet.cli import template_commands

    template_commands.list_templates(_api(), as_json)


@app.command()
def build_interpreter(
    wheels: Annotated[Path | None, typer.Option(file_okay=False, help="Take its Python packages from here.")] = None,
    minimal: Annotated[bool, typer.Option("--minimal", help="Leave out numpy, pandas and matplotlib.")] = False,
    download_only: Annotated[bool, typer.Option("--download-only", help="Fill --wheels, and build nothing.")] = False,
) -> None:
    """Build the template on which E2B's code interpreter SDKs run code."""
    from ramet import interpreter
    from ramet.cli import template_commands

    if not download_only:
        template_commands.build_interpreter(_api(), wheels, science=not minimal)
    elif wheels:
        interpreter.download_wheels(wheels, science=not minimal)
    else:
        raise InvalidRequest("--download-only needs --wheels DIR.")
