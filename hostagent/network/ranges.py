"""The addresses that are not the internet."""

from collections.abc import Iterable
from ipaddress import IPv4Network


def _networks(*texts: str) -> tuple[IPv4Network, ...]:
    return tuple(map(IPv4Network, texts))


SLIRP_NETWORK = IPv4Network("169.254.2.0/24")
"""Link-local, since its usual 10.0.2.0/24 would hide a common subnet of real networks."""

NEVER = _networks(
    "0.0.0.0/8",  # Linux takes a connection to 0.0.0.0 as one to itself
    "127.0.0.0/8",
    "169.254.0.20/30",  # the guest and its gateway
    str(SLIRP_NETWORK),
    "224.0.0.0/4",  # multicast
    "255.255.255.255/32",
)
"""Not even the operator can open these."""

METADATA = _networks(
    "100.100.100.200/32",  # Alibaba
    "168.63.129.16/32",  # Azure's wire server: a public address that only its own VMs can reach
    "169.254.0.0/16",  # most clouds
    "192.0.0.0/24",  # protocol assignments, Oracle's old service
)
"""The operator opens these only by naming the very address."""

PRIVATE = _networks(
    "10.0.0.0/8",
    "100.64.0.0/10",  # carrier NAT, Tailscale
    "172.16.0.0/12",
    "192.168.0.0/16",
    "198.18.0.0/15",  # benchmarking, and often used as private space
    "240.0.0.0/4",  # reserved
)


def within(network: IPv4Network, others: Iterable[IPv4Network]) -> bool:
    return any(network.subnet_of(other) for other in others)
