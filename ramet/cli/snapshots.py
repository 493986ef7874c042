"""`ramet snapshots`."""

from collections import defaultdict
from typing import Annotated, Any

import typer

from ramet.cli import output
from ramet.cli.arguments import OfSandbox, SandboxId, api
from ramet.cli.output import AsJson
from ramet.progress import waiting
from ramet.remote.paths import e2b_path, path_of

app = typer.Typer(help="Take, list and delete snapshots of sandboxes.", no_args_is_help=True)


@app.command()
def create(
    sandbox: SandboxId,
    name: Annotated[str | None, typer.Argument(help="NAME or NAME:TAG.")] = None,
    memory: Annotated[bool, typer.Option(help="Without it, only the files are kept.")] = True,
    as_json: AsJson = False,
) -> None:
    """Take a snapshot of a running sandbox, and print its name."""
    with waiting(f"Taking a snapshot of {sandbox}"):
        body = {"name": name, "memory": memory}
        taken = api().call("POST", e2b_path("sandboxes", sandbox, "snapshots"), body, slow=True)
    if as_json:
        output.print_json([taken])
    else:
        print(taken["snapshotID"])


@app.command("ls")
def list_snapshots(sandbox: OfSandbox = None, as_json: AsJson = False) -> None:
    """Print the snapshots as a tree: each under the one that its sandbox had last taken or started from."""
    found = list(api().pages(path_of("snapshots"), sandbox=sandbox))[::-1]
    if as_json:
        return output.print_json(found)
    names = {each["id"]: each["name"] for each in reversed(found)}  # A snapshot may have several.
    children = defaultdict[str | None, list[Any]](list)
    for each in found:
        children[names.get(each["parent_id"])].append(each)
    rows = (
        [lead + each["name"], each["sandbox_id"], "yes" if each["has_memory"] else "no", output.age(each["created_at"])]
        for lead, each in output.tree(children, lambda each: each["name"])
    )
    return output.print_table([["SNAPSHOT", "SANDBOX", "MEMORY", "AGE"], *rows])


@app.command("rm")
def remove(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Without :TAG, all its tags go.")],
) -> None:
    """Delete templates or snapshots. Sandboxes that were made from them are not affected."""
    client = api()
    for name in names:
        client.call("DELETE", e2b_path("templates", name))
