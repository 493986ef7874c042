"""Points the SDK of this process at any service that speaks E2B's API."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from e2b import AuthenticationException, Sandbox

from ramet.errors import SetupError


def _checked(flag: str, url: str) -> str:
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or parts.username or parts.password or parts.query:
        raise SetupError(f"{flag} must be a URL such as http://10.0.0.1:4747, with no password and no query.")
    return url.rstrip("/")


@dataclass(frozen=True)
class Elsewhere:
    url: str
    sandbox_url: str | None
    domain: str | None
    template: str

    def choose(self) -> dict[str, object]:
        """No address is taken from the environment, where it may be another service's. Returns what to report."""
        if not (key := os.environ.get("E2B_API_KEY")):
            raise SetupError("Set E2B_API_KEY to a key of the service at --url.")
        if self.sandbox_url and self.domain:
            raise SetupError("Sandboxes are reached at --sandbox-url or under --domain. Give only one.")
        url = _checked("--url", self.url)
        chosen = {"E2B_API_KEY": key, "E2B_API_URL": url, "E2B_DOMAIN": self.domain or urlsplit(url).netloc}
        if not self.domain:
            chosen["E2B_SANDBOX_URL"] = _checked("--sandbox-url", self.sandbox_url or url)
        for name in [name for name in os.environ if name.startswith("E2B_")]:
            del os.environ[name]
        os.environ.update(chosen)
        try:
            Sandbox.list(limit=1).next_items()
        except AuthenticationException:
            raise SetupError(f"The service at {url} refuses the key in E2B_API_KEY.") from None
        except Exception as error:
            raise SetupError(f"Cannot list the sandboxes at {url}: {error or type(error).__name__}") from None
        return {"service": url, "template": self.template}
