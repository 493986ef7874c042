"""`ramet runs`."""

from typing import Annotated, Any, Literal

import typer

from ramet.cli import output
from ramet.cli.arguments import RunName, api, seconds
from ramet.cli.output import AsJson
from ramet.cli.teams import Cpus, MemoryMb, Sandboxes, quotas_of
from ramet.errors import Busy, RametError
from ramet.progress import waiting
from ramet.remote.paths import path_of

app = typer.Typer(help="List, limit, checkpoint and close runs.", no_args_is_help=True)

CheckpointName = Annotated[str, typer.Argument(metavar="CHECKPOINT")]
_HEADINGS = "RUN STATE RUNNING PAUSED TOTAL CPU_HOURS GIB_HOURS MEAN_REWARD LEASE AGE"


def _cells(run: Any) -> list[object]:
    used, most = run["usage"], run["max_sandboxes"]
    lease = run["lease_ends_at"] and f"{run['on_expiry']} in {output.span(output.seconds_until(run['lease_ends_at']))}"
    counts = [f"{used['running']}{'' if most is None else f' of {most}'}", used["paused"], used["sandboxes"]]
    hours = [f"{used['cpu_seconds'] / 3600:.3f}", f"{used['memory_mb_seconds'] / 1024 / 3600:.3f}"]
    state = run["state"] + (", closing" if run["closing"] else "")
    return [
        run["name"],
        state,
        *counts,
        *hours,
        output.number(used["mean_reward"]),
        lease,
        output.age(run["created_at"]),
    ]


@app.command("ls")
def list_runs(as_json: AsJson = False) -> None:
    """Print the runs and what each has used, the newest first."""
    output.show(api().pages(path_of("runs")), as_json, _HEADINGS, _cells)


@app.command()
def show(run: RunName, as_json: AsJson = False) -> None:
    """Print a run and its checkpoints."""
    client = api()
    found, kept = (client.call("GET", path_of("runs", run, *more)) for more in ((), ("checkpoints",)))
    output.show([found | {"checkpoints": kept}], as_json, _HEADINGS, _cells)
    if kept and not as_json:
        rows = (
            [each["name"], each["count"] if each["is_complete"] else "unfinished", output.age(each["created_at"])]
            for each in kept
        )
        print()
        output.print_table([["CHECKPOINT", "SANDBOXES", "AGE"], *rows])


@app.command("open")
def open_run(
    run: RunName,
    sandboxes: Sandboxes = None,
    memory_mb: MemoryMb = None,
    cpus: Cpus = None,
    lease: Annotated[
        str | None, typer.Option(metavar="TIME|none", help="It closes unless opened again by then.")
    ] = None,
    on_expiry: Annotated[Literal["pause", "kill"] | None, typer.Option(help="What its lease's end does.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a run or open it again, change what is given, and renew its lease."""
    body: dict[str, object] = {**quotas_of(sandboxes, memory_mb, cpus, None)}
    body |= {} if lease is None else {"lease_s": None if lease == "none" else seconds(lease)}
    body |= {"on_expiry": on_expiry} if on_expiry else {}
    output.show([api().call("PUT", path_of("runs", run), body)], as_json, _HEADINGS, _cells)


def _close(run: str, action: str, as_json: bool) -> None:
    with waiting(f"Closing the run {run}"):
        closed = api().call("POST", path_of("runs", run, "close"), {"action": action}, slow=True)
    output.show([closed], as_json, _HEADINGS, _cells)
    if closed["closing"]:
        raise Busy(f"Ramet could not {action} all its sandboxes yet, and keeps trying. Its log says why.")


@app.command()
def pause(run: RunName, as_json: AsJson = False) -> None:
    """Pause all its sandboxes, and take no new ones."""
    _close(run, "pause", as_json)


@app.command()
def kill(run: RunName, as_json: AsJson = False) -> None:
    """Kill all its sandboxes, and take no new ones. Its checkpoints stay."""
    _close(run, "kill", as_json)


def _print_members(checkpoint: Any, column: str, as_json: bool) -> None:
    def cells(member: Any) -> list[object]:
        return [member["sandbox_id"], member[column], member["error"]["message"] if member["error"] else ""]

    output.show(checkpoint["members"], as_json, f"SANDBOX {column.upper()} ERROR", cells)
    if failed := sum(1 for member in checkpoint["members"] if member["error"]):
        raise RametError(f"It failed for {failed} of {len(checkpoint['members'])} sandboxes.")


@app.command()
def checkpoint(run: RunName, name: CheckpointName, as_json: AsJson = False) -> None:
    """Snapshot every rollout in flight. They run on."""
    with waiting(f"Taking the checkpoint {name}"):
        taken = api().call("POST", path_of("runs", run, "checkpoints", name), slow=True)
    _print_members(taken, "snapshot", as_json)


@app.command()
def restore(run: RunName, name: CheckpointName, as_json: AsJson = False) -> None:
    """Leave each rollout paused as it was at a checkpoint. What it has done since is lost."""
    with waiting(f"Restoring the checkpoint {name}"):
        restored = api().call("POST", path_of("runs", run, "checkpoints", name, "restore"), slow=True)
    _print_members(restored, "restored_as", as_json)


@app.command("rm")
def remove(run: RunName, name: Annotated[str | None, typer.Argument(metavar="[CHECKPOINT]")] = None) -> None:
    """Delete one checkpoint, or else a run that has no sandboxes left, with all its checkpoints."""
    api().call("DELETE", path_of("runs", run, *(() if name is None else ("checkpoints", name))), slow=True)
