"""Which Ramet a client reaches, and with which key. It never falls back on E2B's own service."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from ramet import home, keys
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.remote import config_file

_E2B_HOST = re.compile(r"(?:^|\.)e2b(?:-[a-z]+)?\.(?:app|dev|pro)\.?$")
LOOPBACK = ("127.0.0.1", "::1", "localhost")


def check_not_e2b(url: str) -> str:
    """Returns its host."""
    try:
        host = httpx.URL(url).host
    except httpx.InvalidURL as error:
        raise SetupError(f"{url} is not a URL: {error}. Check E2B_API_URL and E2B_DOMAIN.") from None
    if not host or not url.lower().startswith(("http://", "https://")):
        raise SetupError(f"{url} is not a URL with http:// or https://. Check E2B_API_URL and E2B_DOMAIN.")
    if _E2B_HOST.search(host):
        raise SetupError(f'{url} is E2B\'s own service. Point the shell at Ramet: eval "$(ramet env)"')
    return host


def _url_in(variables: Mapping[str, str]) -> str | None:
    domain = variables.get("E2B_DOMAIN")
    return variables.get("E2B_API_URL") or (f"https://api.{domain}" if domain else None)


@dataclass(frozen=True)
class Endpoint:
    url: str
    sandbox_url: str
    key: str | None = field(repr=False)
    """None for the Ramet of the home, which has its own."""
    key_source: str = "E2B_API_KEY"

    def api_key(self, settings: Settings) -> str:
        key = home.api_key(settings) if self.key is None else self.key
        if not (key.isascii() and key.isprintable() and key):
            raise SetupError(f"{self.key_source} must hold the key for {self.url}. `ramet env` prints it there.")
        return key

    def admin_key(self, settings: Settings) -> str:
        if settings.admin_key_file is None:
            file = config_file.load(settings)
            if file.admin_key_file and self.url == (file.api_url or self.url).rstrip("/"):
                path = config_file.path_of(settings).parent / Path(file.admin_key_file).expanduser()
                return keys.read(path, "admin_key_file")[0]
            if self.url != home.api_url(settings) or not settings.home.exists():
                raise SetupError(
                    f"{self.url} is not served from {settings.home}. Set RAMET_ADMIN_KEY_FILE to its admin key's file."
                )
            keys.make_once(keys.admin_file(settings), keys.new_admin_key())
        return keys.admin_keys(settings)[0]


def at(url: str, sandbox_url: str | None, key: str | None, key_source: str = "E2B_API_KEY") -> Endpoint:
    """The gateway takes a sandbox's traffic at the API's address too."""
    for each in filter(None, (url, sandbox_url)):
        check_not_e2b(each)
    return Endpoint(url.rstrip("/"), (sandbox_url or url).rstrip("/"), key, key_source)


def find(settings: Settings) -> Endpoint:
    """By the E2B_* variables, or else RAMET_HOME if it is set, or else the config file, or else the usual home."""
    if url := _url_in(os.environ):
        return at(url, os.environ.get("E2B_SANDBOX_URL"), os.environ.get("E2B_API_KEY", ""))
    if "home" not in settings.model_fields_set and (file := config_file.load(settings)).api_url:
        key = file.api_key or os.environ.get("E2B_API_KEY", "")
        return at(file.api_url or "", file.sandbox_url, key, f"api_key in {config_file.path_of(settings)}")
    return at(home.api_url(settings), None, None)
