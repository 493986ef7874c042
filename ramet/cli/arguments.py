"""What the commands for daily work share: their arguments, and their way to the API."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from ramet.config import load_settings
from ramet.errors import RametError

if TYPE_CHECKING:
    from ramet.remote.api import Api

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
_PART = r"([0-9]{1,10})([dhms]|$)"


def api() -> "Api":
    from ramet.remote import endpoint
    from ramet.remote.api import Api

    found = endpoint.find(settings := load_settings())
    return Api(found, found.api_key(settings))


def seconds(text: str) -> int:
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise typer.BadParameter(f"{text!r} is not a length of time. Write 90, 90s, 15m, 2h or 1h30m.")
    return sum(int(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))


def assignments(given: list[str] | None, flag: str) -> dict[str, str]:
    """No error repeats what was given, which may be a secret."""
    if not all(each.partition("=")[0] and "=" in each for each in given or ()):
        raise typer.BadParameter(f"{flag} takes NAME=VALUE.")
    return {name: value for name, _, value in (each.partition("=") for each in given or ())}


def _sandbox_ids(incomplete: str) -> list[str]:
    with suppress(RametError, OSError):
        listed = api().call("GET", "/v2/sandboxes", limit=1000)
        return [each["sandboxID"] for each in listed if each["sandboxID"].startswith(incomplete)]
    return []


def _run_names(incomplete: str) -> list[str]:
    with suppress(RametError, OSError):
        return [each["name"] for each in api().call("GET", "/ramet/v1/runs") if each["name"].startswith(incomplete)]
    return []


SandboxId = Annotated[str, typer.Argument(metavar="SANDBOX", autocompletion=_sandbox_ids)]
SandboxIds = Annotated[list[str], typer.Argument(metavar="SANDBOX...", autocompletion=_sandbox_ids)]
OfSandbox = Annotated[str | None, typer.Option("--sandbox", help="Only this sandbox's.", autocompletion=_sandbox_ids)]
RunName = Annotated[str, typer.Argument(metavar="RUN", autocompletion=_run_names)]
OfRun = Annotated[str | None, typer.Option("--run", help="Only this run's.", autocompletion=_run_names)]
Lifetime = Annotated[
    int | None,
    typer.Option("--timeout", parser=seconds, metavar="TIME", help="How long it lives, such as 30m. Default: an hour."),
]
User = Annotated[str | None, typer.Option("--user", "-u", help="Default: the template's.")]
Envs = Annotated[list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="May be repeated.")]
