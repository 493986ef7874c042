"""Registry logins from Docker's config.json, and from the credential helpers that it names."""

import base64
import subprocess
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from ramet.errors import SetupError
from ramet.image_names import DOCKER_HUB, registry_name
from ramet.import_wire import RegistryLogin

HELPER_TIMEOUT_S = 120
_HUB_ADDRESS = "https://index.docker.io/v1/"
_TOKEN_USER = "<token>"


class _Auth(BaseModel):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _Config(BaseModel):
    auths: dict[str, _Auth] = {}
    helpers: dict[str, str] = Field(default={}, alias="credHelpers")
    store: str = Field(default="", alias="credsStore")


class _Answer(BaseModel):
    username: str = Field(alias="Username")
    secret: str = Field(alias="Secret")


def _registry_of(address: str) -> str:
    return registry_name(address.rpartition("://")[2].partition("/")[0])


def _from_helper(helper: str, registry: str) -> tuple[str, str]:
    program, address = f"docker-credential-{helper}", _HUB_ADDRESS if registry == DOCKER_HUB else registry
    try:
        done = subprocess.run([program, "get"], input=address, capture_output=True, text=True, timeout=HELPER_TIMEOUT_S)
        if done.returncode == 0:
            answer = _Answer.model_validate_json(done.stdout)
            return answer.username, answer.secret
    except (OSError, subprocess.TimeoutExpired, ValidationError) as error:
        raise SetupError(f"{program} gave no login for {registry}: {type(error).__name__}.") from None
    if "credentials not found" in done.stdout:
        return "", ""
    raise SetupError(f"{program} gave no login for {registry}: {(done.stdout + done.stderr).strip()[:500]}")


def _from_file(entry: _Auth, registry: str) -> tuple[str, str]:
    if entry.identitytoken:
        return _TOKEN_USER, entry.identitytoken
    if not entry.auth:
        return entry.username, entry.password
    try:
        username, password = base64.b64decode(entry.auth).decode().split(":", 1)
    except ValueError:
        raise SetupError(f"The `auth` of {registry} in the Docker config is not user:password in base64.") from None
    return username, password


def read(path: Path, registries: Collection[str]) -> dict[str, RegistryLogin]:
    """Only for those registries, so that no other login leaves this machine."""
    try:
        config = _Config.model_validate_json(path.read_text(encoding="utf-8-sig", errors="replace"))
    except ValidationError as invalid:  # Its own text would quote the passwords.
        raise SetupError(f"{path} is not a Docker config file: {invalid.errors()[0]['msg']}.") from None
    entries = {_registry_of(address): entry for address, entry in config.auths.items()}
    helpers = {_registry_of(address): helper for address, helper in config.helpers.items()}
    logins = {}
    for registry in registries:
        helper = helpers.get(registry, config.store)
        username, password = _from_helper(helper, registry) if helper else ("", "")
        if not password:
            username, password = _from_file(entries.get(registry, _Auth()), registry)
        if username == _TOKEN_USER:
            raise SetupError(f"The login for {registry} is an identity token. Log in with a username and a password.")
        if password:
            logins[registry] = RegistryLogin(username=username, password=password)
    return logins
