"""What one sandbox may reach, in E2B's terms. It only ever narrows what the operator lets guests reach."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, ip_interface
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

ALL_TRAFFIC = "0.0.0.0/0"
MAX_ENTRIES = 1000
"""In each list. With MAX_CHARACTERS, it keeps a policy within one message and one unprivileged nftables transaction."""
MAX_CHARACTERS = 64_000

# E2B's guests ask this server, so code written for E2B turns DNS on and off by allowing or denying it.
_E2B_RESOLVER = IPv4Address("8.8.8.8")
_ADDRESS = re.compile(r"[0-9a-fA-F:.]{2,45}(/[0-9]{1,3})?")
# A last label of digits would pass a mistyped address off as a name.
_DOMAIN = re.compile(r"(?=.{1,253}\Z)([a-z0-9_-]{1,63}\.)*(?![0-9]+\Z)[a-z0-9_-]{1,63}", re.ASCII | re.IGNORECASE)


def is_domain(text: str) -> bool:
    return _DOMAIN.fullmatch(text) is not None


def _is_pattern(entry: str) -> bool:
    return entry == "*" or is_domain(entry.removeprefix("*."))


def _is_address(entry: str) -> bool:
    try:
        parsed = ip_interface(entry) if _ADDRESS.fullmatch(entry) else None
    except ValueError:
        return False
    # A bare 0.0.0.0 is nearly always meant as everything, and would match nothing.
    return parsed is not None and not parsed.network.is_unspecified


def _ipv4_networks(entries: Iterable[str]) -> list[IPv4Network]:
    """IPv6 entries are accepted and need no rule: guests have no IPv6."""
    return [IPv4Network(entry, strict=False) for entry in entries if ":" not in entry and not _is_pattern(entry)]


class NetworkPolicy(BaseModel):
    """An allowed entry beats a denied one, and what neither list names is allowed. Entries are kept as written."""

    model_config = ConfigDict(frozen=True)

    allow_internet_access: bool | None = None
    """False denies ALL_TRAFFIC."""
    allow_out: tuple[str, ...] = ()
    """Addresses, ranges, domains, `*.domain` and `*`."""
    deny_out: tuple[str, ...] = ()
    """Addresses and ranges."""
    dns_servers: tuple[str, ...] | None = None
    """Allowed along with any domain. None is Ramet's own resolver alone, and an empty list turns that off too."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if max(len(self.allow_out), len(self.deny_out)) > MAX_ENTRIES:
            raise ValueError(f"allowOut and denyOut can each have up to {MAX_ENTRIES} entries; use wider ranges")
        if sum(map(len, self.allow_out + self.deny_out)) > MAX_CHARACTERS:
            raise ValueError(f"allowOut and denyOut can have up to {MAX_CHARACTERS} characters in all; use *.domain")
        for entry in self.deny_out:
            if not _is_address(entry):
                raise ValueError(
                    f"invalid denied CIDR {entry[:100]!r}: denyOut takes addresses and ranges but no domains, "
                    f"and {ALL_TRAFFIC} for everything"
                )
        for entry in self.allow_out:
            if not _is_address(entry) and not _is_pattern(entry):
                raise ValueError(
                    f"invalid allowed address {entry[:100]!r}: allowOut takes addresses, ranges, domains and *.domain, "
                    "with no scheme, port or path"
                )
        for entry in self.dns_servers or ():
            if not _is_address(entry) or set(entry) & set(":/"):
                raise ValueError(f"invalid DNS server {entry[:100]!r}: dnsServers takes IPv4 addresses")
        if self.domains and self.allow_internet_access is not False and ALL_TRAFFIC not in self.deny_out:
            raise ValueError(f"domains in allowOut restrict nothing unless denyOut has ALL_TRAFFIC ({ALL_TRAFFIC})")
        return self

    @property
    def allowed(self) -> list[IPv4Network]:
        return _ipv4_networks(self.allow_out + ((self.dns_servers or ()) if self.domains else ()))

    @property
    def denied(self) -> list[IPv4Network]:
        return _ipv4_networks([ALL_TRAFFIC] if self.allow_internet_access is False else self.deny_out)

    @property
    def domains(self) -> frozenset[str]:
        return frozenset(entry.lower() for entry in self.allow_out if _is_pattern(entry))


class Verdicts:
    """A policy, parsed once for many questions."""

    def __init__(self, policy: NetworkPolicy) -> None:
        self.allowed, self.denied, self.domains = policy.allowed, policy.denied, policy.domains
        self._has_dns_servers = policy.dns_servers != ()

    @property
    def permits_dns(self) -> bool:
        return (bool(self.domains) and self._has_dns_servers) or self.permits_address(_E2B_RESOLVER)

    def permits_address(self, address: IPv4Address) -> bool:
        return any(address in net for net in self.allowed) or not any(address in net for net in self.denied)

    def permits_name(self, name: str) -> bool:
        """`*.example.com` matches at any depth, and not example.com itself."""
        labels = name.lower().split(".")
        wildcards = (".".join(["*", *labels[start:]]) for start in range(1, len(labels) + 1))
        return is_domain(name) and not self.domains.isdisjoint([name.lower(), *wildcards])
