"""What RUN, ENV, USER and WORKDIR do."""

import errno
import posixpath
import re

from hostagent.builds.accounts import Accounts
from hostagent.builds.errors import StepFailed
from hostagent.builds.variables import expand
from hostagent.guest.client import Guest
from hostagent.guest.streams import NO_SUCH_USER, GuestError
from hostagent.snapshots.manifest import Workload
from hostagent.templates.shell import Output, abridged, describe, spawn
from ramet.build_wire import Step

MAX_ENVS_BYTES = 1 << 20
_ARGUMENTS = {
    "RUN": (range(1, 3), "a command, and maybe a user"),
    "COPY": (range(2, 5), "a source and a destination, and maybe an owner and a mode"),
    "ENV": (range(2, 1 << 32, 2), "pairs of a name and a value"),
    "WORKDIR": (range(1, 2), "a path"),
    "USER": (range(1, 3), "a user"),
}


def title(step: Step) -> str:
    """The values of variables are left out, as they may be secrets."""
    shown = step.args[::2] if step.type == "ENV" else step.args[: 2 if step.type == "COPY" else 1]
    return abridged(" ".join([step.type, *shown]).replace("\0", ""))


def check(step: Step) -> None:
    counts, wanted = _ARGUMENTS[step.type]
    if len(step.args) not in counts or not (step.args[0] or step.type == "RUN"):
        raise StepFailed(f"{step.type} takes {wanted}.")
    if any("\0" in argument for argument in step.args):
        raise StepFailed(f"An argument of {step.type} holds a NUL character.")
    if step.type == "ENV" and not all(name and "=" not in name for name in step.args[::2]):
        raise StepFailed("A variable's name cannot be empty or hold '='.")
    if step.type == "COPY" and step.files_hash is None:
        raise StepFailed("COPY needs the hash of its files.")
    if step.type == "COPY" and not re.fullmatch(r"0*[0-7]{0,4}", "".join(step.args[3:])):
        raise StepFailed(f"'{abridged(step.args[3])}' is not a mode in octal.")


def workload_after(step: Step, workload: Workload) -> Workload:
    before = workload.environment
    if step.type == "ENV":
        envs = dict(workload.envs)
        size = sum(map(len, envs.values()))
        for name, value in zip(step.args[::2], step.args[1::2], strict=True):
            size -= len(envs.get(name, ""))
            envs[name] = expand(value, before)
            if (size := size + len(envs[name])) > MAX_ENVS_BYTES:
                raise StepFailed(f"The variables are over {MAX_ENVS_BYTES} bytes, more than Linux passes on.")
        return workload.model_copy(update={"envs": envs})
    if step.type == "USER":
        return workload.model_copy(update={"user": expand(step.args[0], before) or "root"})
    if step.type == "WORKDIR":
        path = posixpath.join(workload.workdir or "/", expand(step.args[0], before))
        return workload.model_copy(update={"workdir": posixpath.normpath(path)})
    return workload


def needs_guest(step: Step, after: Workload) -> bool:
    """Every converted Dockerfile begins with USER root and WORKDIR /."""
    return {"ENV": False, "USER": after.user != "root", "WORKDIR": after.workdir != "/"}.get(step.type, True)


async def ensure_user(guest: Guest, user: str) -> bool:
    """Returns whether it had to be made."""
    return await (await Accounts.read(guest)).ensure(user)


async def ensure_directory(guest: Guest, owner: str, path: str) -> bool:
    """Returns whether it had to be made. Missing parents go to the same owner."""
    try:
        await guest.make_directory(owner, path)
    except GuestError as error:
        if error.number != errno.EEXIST:
            raise
        return False
    return True


async def run(guest: Guest, step: Step, workload: Workload, output: Output) -> None:
    line, user = step.args[0], "".join(step.args[1:]) or workload.user
    # These are E2B's words, which programs match on.
    failed = f"failed to run command '{abridged(line)}'"
    try:
        with await spawn(guest, line, workload.model_copy(update={"user": user})) as stream:
            end = await output.follow(stream)
    except GuestError as error:
        if error.number == NO_SUCH_USER:
            raise StepFailed(f"{failed}: command failed: unauthenticated: invalid username: '{user}'.") from None
        raise type(error)(f"{failed}: {error}", error.number) from None
    if end.code != 0:
        raise StepFailed(f"{failed}: {describe(end)}.{output.ending}")
