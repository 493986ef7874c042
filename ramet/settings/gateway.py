"""The names, certificates and limits of the way in to sandboxes."""

import ipaddress
import re
from pathlib import Path

from pydantic import BaseModel, Field, field_validator

from ramet.settings.words import Words

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = re.compile(rf"(?:{_LABEL}\.)*(?![0-9]+(?::|\Z)){_LABEL}(?::([1-9][0-9]{{0,4}}))?")


class GatewaySettings(BaseModel):
    domain: str | None = None
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None
    trusted_proxies: Words = ("127.0.0.1", "::1")
    cors_origins: Words = ("*",)
    max_port_connections: int = Field(default=1024, ge=1)
    max_header_kb: int = Field(default=128, ge=8, le=4096)

    @field_validator("domain")
    @classmethod
    def _a_domain(cls, domain: str | None) -> str | None:
        if domain is None:
            return None
        found = _DOMAIN.fullmatch(domain.lower())
        if not found or int(found[1] or 0) > 65535:
            raise ValueError("give a DNS name, with no scheme or `*.`, such as example.com or example.com:8443")
        return found[0]

    @field_validator("trusted_proxies")
    @classmethod
    def _networks(cls, proxies: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(ipaddress.ip_network(proxy, strict=False)) for proxy in proxies)
