"""The operator's network settings, checked, and the names and addresses that follow from them."""

import hashlib
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, ip_address
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ConfigDict

from hostagent.network import ranges
from ramet.errors import SetupError

if TYPE_CHECKING:  # The helper process has no use for it, and starts sooner.
    from ramet.config import Settings

LINK_PREFIX = "ramet"
MAX_SLOTS = 1 << 16


class Service(BaseModel):
    model_config = ConfigDict(frozen=True)

    network: IPv4Network
    port: int | None

    @property
    def is_one_address(self) -> bool:
        return self.network.num_addresses == 1


@dataclass(frozen=True)
class Link:
    """The veth pair between the hub and one slot."""

    name: str
    """Of the hub's end."""
    hub_address: str
    slot_address: str


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    tag: str
    """Tells this home's links and rules from those of another home on the same host."""
    pool: IPv4Network
    allow: tuple[Service, ...]
    deny: tuple[Service, ...]
    dns_servers: tuple[str, ...]

    @classmethod
    def from_settings(cls, settings: "Settings") -> Self:
        pool = _pool(settings.address_pool)
        allow = tuple(_service("RAMET_EGRESS_ALLOW", entry) for entry in settings.egress_allow)
        for service in allow:
            if ranges.within(service.network, (*ranges.NEVER, pool)):
                raise SetupError(
                    f"RAMET_EGRESS_ALLOW has {service.network}, which is loopback, multicast or part of the sandboxes' "
                    "own network. Name an address that the service has on a real network, outside RAMET_ADDRESS_POOL."
                )
        return cls(
            tag=hashlib.sha256(bytes(settings.home.resolve())).hexdigest()[:6],
            pool=pool,
            allow=allow,
            deny=tuple(_service("RAMET_EGRESS_DENY", entry) for entry in settings.egress_deny),
            dns_servers=tuple(map(_dns_server, settings.dns_servers)),
        )

    @property
    def slot_count(self) -> int:
        return min(self.pool.num_addresses // 2, MAX_SLOTS)

    @property
    def link_prefix(self) -> str:
        return LINK_PREFIX + self.tag

    @property
    def log_group(self) -> int:
        """For nftables to tell of refusals. It is far from the low ones that a host's own firewall would use."""
        return 0x8000 | int(self.tag, 16) & 0x7FFF

    def link(self, index: int) -> Link:
        """Slot n has the nth /31 of the pool. The name fills the 15 characters that Linux allows."""
        return Link(f"{self.link_prefix}{index:04x}", str(self.pool[2 * index]), str(self.pool[2 * index + 1]))

    def index_of(self, address: str) -> int | None:
        """The slot that has this address, or had it."""
        offset = int(IPv4Address(address)) - int(self.pool.network_address)
        return offset // 2 if 0 <= offset < 2 * self.slot_count and offset % 2 else None


def _pool(text: str) -> IPv4Network:
    try:
        pool = IPv4Network(text)
    except ValueError as error:
        raise SetupError(f"RAMET_ADDRESS_POOL={text}: {error}. Give an IPv4 range, such as 10.213.0.0/16.") from None
    if not ranges.within(pool, ranges.PRIVATE) or pool.prefixlen > 30:
        raise SetupError(
            f"RAMET_ADDRESS_POOL={text} must be a private range of four addresses or more, such as 10.213.0.0/16."
        )
    return pool


def _service(variable: str, entry: str) -> Service:
    address, colon, port = entry.partition(":")
    try:
        service = Service(network=IPv4Network(address), port=int(port) if colon else None)
        if service.port is not None and not 0 < service.port < 1 << 16:
            raise ValueError("no such port")
    except ValueError as error:
        raise SetupError(
            f"{variable} has {entry!r} ({error}). An entry is an IPv4 address or range with an optional port, "
            "such as 10.0.0.5, 10.0.0.0/24 or 10.0.0.5:8080."
        ) from None
    return service


def _dns_server(entry: str) -> str:
    try:
        return str(ip_address(entry))
    except ValueError:
        raise SetupError(f"RAMET_DNS_SERVERS has {entry!r}. An entry is an address with no port.") from None
