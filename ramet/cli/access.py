"""The commands that reach into a sandbox: exec, shell, cp and port-forward. Each imports what it needs when it runs."""

import re
import shlex
from typing import Annotated

import typer

from ramet.cli.arguments import Envs, SandboxId, User, api, assignments, seconds
from ramet.errors import RametError
from ramet.progress import complain

app = typer.Typer()

OWN_FAILURE = 125
"""As with `timeout` and `docker run`, so that a script can tell it from the command's."""

Cwd = Annotated[str | None, typer.Option("--cwd", "-w", help="Default: the template's.")]


@app.command("exec")
def execute(
    sandbox: SandboxId,
    command: Annotated[list[str], typer.Argument(help="After --. A single word is a line for the shell.")],
    user: User = None,
    cwd: Cwd = None,
    env: Envs = None,
    timeout: Annotated[int | None, typer.Option(parser=seconds, metavar="TIME", help="Kill it after this.")] = None,
    no_input: Annotated[bool, typer.Option("--no-input", "-n", help="Do not pass on a pipe or a file.")] = False,
) -> None:
    """Run a command, and exit with its status: 124 at its timeout, and 125 if Ramet could not run it."""
    from ramet.cli.terminal import run_command
    from ramet.remote.inside import Inside

    line, envs = command[0] if len(command) == 1 else shlex.join(command), assignments(env, "--env")
    try:
        status = run_command(Inside.of(api(), sandbox, user), line, envs, cwd, timeout or 0, with_input=not no_input)
    except RametError as error:
        complain(error)
        status = OWN_FAILURE
    raise typer.Exit(status)


@app.command()
def shell(sandbox: SandboxId, user: User = None, cwd: Cwd = None, env: Envs = None) -> None:
    """Open a shell on a terminal."""
    from ramet.cli.terminal import run_shell
    from ramet.remote.inside import Inside

    try:
        status = run_shell(Inside.of(api(), sandbox, user), assignments(env, "--env"), cwd)
    except RametError as error:
        complain(error)
        status = OWN_FAILURE
    raise typer.Exit(status)


@app.command("cp")
def copy(
    source: Annotated[str, typer.Argument(help="A path, SANDBOX:PATH, or - for standard input.")],
    target: Annotated[str, typer.Argument(help="The other of the two, or - for standard output.")],
    user: User = None,
) -> None:
    """Copy a file or a directory into a sandbox, or out of one."""
    from ramet.cli import copying
    from ramet.remote.inside import Inside

    out_of, into = (re.fullmatch(r"(?s)([a-z0-9-]{2,}):(.*)", each) for each in (source, target))
    if out_of and not into:
        copying.download(Inside.of(api(), out_of[1], user), out_of[2], target)
    elif into and not out_of:
        copying.upload(Inside.of(api(), into[1], user), source, into[2])
    else:
        raise typer.BadParameter("One of the two must be SANDBOX:PATH, and the other a path here, such as ./a:b.")


def _ports(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if not found or not (int(found[1] or 0) < 1 << 16 and 0 < int(found[2]) < 1 << 16):
        raise typer.BadParameter(f"{text!r} is neither PORT nor LOCAL:PORT. Ports run from 1 to 65535.")
    return int(found[1] or found[2]), int(found[2])


@app.command()
def port_forward(
    sandbox: SandboxId,
    ports: Annotated[list[str], typer.Argument(metavar="[LOCAL:]PORT...", help="A local port of 0 picks a free one.")],
    bind: Annotated[str, typer.Option(help="Whoever reaches this address reaches the sandbox's ports.")] = "127.0.0.1",
) -> None:
    """Carry TCP connections from ports here to a sandbox's, until Ctrl-C."""
    from ramet.cli.forwarding import forward
    from ramet.remote.inside import Inside

    wanted = list(map(_ports, ports))
    forward(Inside.of(api(), sandbox), bind, wanted)
