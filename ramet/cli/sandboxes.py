"""The commands for a sandbox's life: create, ls, pause, resume, fork, kill, timeout, rollback, mark and tree."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ramet.cli import output
from ramet.cli.arguments import Envs, Lifetime, OfRun, SandboxId, SandboxIds, api, assignments, seconds
from ramet.cli.output import AsJson
from ramet.config import load_settings
from ramet.errors import RametError
from ramet.progress import complain, waiting
from ramet.remote import config_file
from ramet.remote.paths import e2b_path, path_of
from ramet.rollout_wire import RUN_KEY

app = typer.Typer()

_TOKENS = ("envdAccessToken", "trafficAccessToken")

Metadata = Annotated[list[str] | None, typer.Option("--metadata", "-m", metavar="KEY=VALUE", help="May be repeated.")]


def _lifetime(given: int | None) -> int:
    return config_file.load(load_settings()).timeout if given is None else given


def _for_each(sandbox_ids: list[str], doing: str, work: Callable[[str], object]) -> None:
    """One that fails does not stop the rest."""
    failures = 0
    for sandbox_id in sandbox_ids:
        try:
            with waiting(f"{doing} {sandbox_id}"):
                work(sandbox_id)
        except RametError as error:
            failures += 1
            complain(error)
    raise typer.Exit(int(failures > 0))


@app.command()
def create(
    template: Annotated[str | None, typer.Argument(help="A template, a snapshot or an image. Default: base.")] = None,
    timeout: Lifetime = None,
    env: Envs = None,
    metadata: Metadata = None,
    run: Annotated[str | None, typer.Option(help="The run that it joins.")] = None,
    cpu_count: Annotated[int | None, typer.Option(min=1)] = None,
    memory_mb: Annotated[int | None, typer.Option(min=128)] = None,
    internet: Annotated[bool, typer.Option(help="Whether it may reach the internet.")] = True,
    auto_pause: Annotated[bool, typer.Option("--auto-pause", help="Pause it at its timeout, and do not kill.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start a sandbox, and print its id."""
    defaults = config_file.load(load_settings())
    template, run = template or defaults.template, run or defaults.run
    body = {
        "templateID": template,
        "timeout": defaults.timeout if timeout is None else timeout,
        "envVars": assignments(env, "--env"),
        "metadata": ({RUN_KEY: run} if run else {}) | assignments(metadata, "--metadata"),
        "cpuCount": cpu_count,
        "memoryMB": memory_mb,
        "allow_internet_access": None if internet else False,
        "autoPause": auto_pause,
    }
    with waiting(f"Starting a sandbox from {template}"):
        made = api().call("POST", "/v2/sandboxes", body, slow=True)
    if as_json:
        output.print_json([{name: value for name, value in made.items() if name not in _TOKENS}])
    else:
        print(made["sandboxID"])


def _live(each: Any) -> list[object]:
    left = output.span(output.seconds_until(each["endAt"])) if each["state"] == "running" else None
    size = [each["cpuCount"], each["memoryMB"]]
    about = [each["sandboxID"], each["state"], each.get("alias") or each["templateID"]]
    return [*about, *size, output.age(each["startedAt"]), left, output.pairs(each["metadata"])]


def _on_record(each: Any) -> list[object]:
    about = [each[name] for name in ("sandbox_id", "state", "origin", "run")]
    return [*about, output.span(each["seconds"]), output.number(each["reward"]), output.pairs(each["labels"])]


_ON_RECORD = "SANDBOX STATE ORIGIN RUN RAN REWARD LABELS"


@app.command("ls")
def list_sandboxes(
    run: OfRun = None,
    metadata: Metadata = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Also those that have ended, with rewards.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only their ids.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the running and paused sandboxes, the newest first."""
    from urllib.parse import quote, urlencode

    if everything and metadata:
        raise typer.BadParameter("Metadata is not kept once a sandbox has ended, so --all cannot go by it.")
    if everything:
        found, key, headings, cells = api().pages(path_of("sandboxes"), run=run), "sandbox_id", _ON_RECORD, _on_record
    else:
        wanted = assignments(metadata, "--metadata") | ({RUN_KEY: run} if run else {})
        encoded = urlencode({quote(name): quote(value) for name, value in wanted.items()})
        found, key = api().pages("/v2/sandboxes", metadata=encoded or None), "sandboxID"
        headings, cells = "SANDBOX STATE TEMPLATE CPUS MEMORY_MB AGE LEFT METADATA", _live
    if quiet:
        sys.stdout.writelines(f"{each[key]}\n" for each in found)
    else:
        output.show(found, as_json, headings, cells)


@app.command()
def pause(sandboxes: SandboxIds) -> None:
    """Keep a sandbox's memory and files, and free its host."""
    client = api()
    _for_each(sandboxes, "Pausing", lambda each: client.call("POST", e2b_path("sandboxes", each, "pause"), slow=True))


@app.command()
def resume(sandboxes: SandboxIds, timeout: Lifetime = None) -> None:
    """Let a paused sandbox go on."""
    client, body = api(), {"timeout": _lifetime(timeout)}
    _for_each(sandboxes, "Resuming", lambda each: client.call("POST", e2b_path("sandboxes", each, "connect"), body))


@app.command()
def kill(sandboxes: SandboxIds) -> None:
    """End sandboxes, running or paused. Their snapshots stay."""
    client = api()
    _for_each(sandboxes, "Killing", lambda each: client.call("DELETE", e2b_path("sandboxes", each)))


@app.command()
def fork(
    sandbox: SandboxId,
    count: Annotated[int, typer.Option("--count", "-n", min=1)] = 1,
    timeout: Lifetime = None,
    as_json: AsJson = False,
) -> None:
    """Start copies of a running or paused sandbox, and print their ids."""
    from ramet.remote.api import error_from
    from ramet.wire import Failure

    with waiting(f"Forking {sandbox} into {count}"):
        body = {"count": count, "timeout_s": _lifetime(timeout)}
        children = api().call("POST", path_of("sandboxes", sandbox, "forks"), body, slow=True)
    for child in children:
        if as_json:
            output.print_json([child])
        elif child["error"]:
            complain(error_from(Failure(**child["error"])))
        else:
            print(child["sandbox_id"])
    raise typer.Exit(int(any(child["error"] for child in children)))


@app.command()
def timeout(
    sandbox: SandboxId, time: Annotated[int, typer.Argument(parser=seconds, metavar="TIME", help="Such as 90s or 2h.")]
) -> None:
    """Set how long a running sandbox lives from now."""
    api().call("POST", e2b_path("sandboxes", sandbox, "timeout"), {"timeout": time})


@app.command()
def rollback(sandbox: SandboxId, snapshot: str) -> None:
    """Take a sandbox back to a snapshot. It keeps its id, and loses all that it did since."""
    with waiting(f"Rolling {sandbox} back"):
        api().call("POST", path_of("sandboxes", sandbox, "rollback"), {"snapshot": snapshot})


@app.command()
def mark(
    sandbox: SandboxId,
    reward: Annotated[float | None, typer.Option(min=-1e15, max=1e15)] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An empty value removes it.")] = None,
) -> None:
    """Attach a reward or labels to a sandbox, also to one that has ended."""
    if reward is not None and math.isnan(reward):
        raise typer.BadParameter("--reward must be a number.")
    labels = {name: value or None for name, value in assignments(label, "--label").items()}
    api().call(
        "PATCH", path_of("sandboxes", sandbox), {"labels": labels} | ({} if reward is None else {"reward": reward})
    )


@app.command()
def tree(sandbox: SandboxId, as_json: AsJson = False) -> None:
    """Print a sandbox's ancestors and all its descendants, with their rewards."""
    client, children = api(), defaultdict[str | None, list[Any]](list)
    line = client.call("GET", path_of("sandboxes", sandbox, "lineage"))
    for parent, node in zip([None, *(each["sandbox_id"] for each in line)], line, strict=False):
        children[parent].append(node)
    parents = [sandbox]
    for parent in parents:
        children[parent] = list(client.pages(path_of("sandboxes"), parent=parent, order="asc"))
        parents += [each["sandbox_id"] for each in children[parent] if each["children"]]
    drawn = list(output.tree(children, lambda node: node["sandbox_id"]))
    if as_json:
        output.print_json(node for _, node in drawn)
    else:
        rows = ([lead + node["sandbox_id"], *_on_record(node)[1:]] for lead, node in drawn)
        output.print_table([_ON_RECORD.split(), *rows])
