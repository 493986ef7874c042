"""The nftables rules. A slot's rules decide who may speak; the hub's decide to whom.

Destinations are judged in the hub so that one transaction tells every slot of a new host address.
"""

import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Network, collapse_addresses

from hostagent.network import requirements
from hostagent.network.base import GATEWAY_ADDRESS, GUEST_ADDRESS, TAP_NAME

TAP = TAP_NAME
TO_HUB = "hub"

NOT_INTERNET = tuple(
    IPv4Network(text)
    for text in (
        "0.0.0.0/8",  # Linux takes a connection to 0.0.0.0 as one to itself
        "10.0.0.0/8",  # also holds the links between slots and hub, and slirp4netns's own addresses
        "100.64.0.0/10",  # carrier NAT, Tailscale, Alibaba's metadata service
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's wire server: a public address that only its own VMs can reach
        "169.254.0.0/16",  # most clouds' metadata service
        "172.16.0.0/12",
        "192.0.0.0/24",  # protocol assignments, Oracle's old metadata service
        "192.168.0.0/16",
        "198.18.0.0/15",  # benchmarking, and often used as private space
        "224.0.0.0/4",  # multicast
        "240.0.0.0/4",  # reserved, and broadcast
    )
)

_REFUSE = """
    chain refuse {
        meta l4proto tcp reject with tcp reset
        reject with icmp type admin-prohibited
    }
    chain input {
        type filter hook input priority filter; policy drop;
        goto refuse
    }
"""


@dataclass(frozen=True)
class Firewall:
    """Each method acts on the calling thread's network namespace, in one transaction."""

    nft: str
    uplink_interface: str
    dns_address: str

    def guard_slot(self) -> None:
        # A refusal of a forged packet would go to the forged address, so those are dropped. IP options are dropped
        # because a source route changes the destination after the rules have judged it. NAT skips invalid packets.
        self._load(f"""
            table ip ramet {{
                {_REFUSE}
                chain screen {{
                    type filter hook prerouting priority raw;
                    iifname "{TAP}" ip saddr != {GUEST_ADDRESS} drop
                    iifname "{TAP}" ip hdrlength != 5 drop
                }}
                chain dns {{
                    type nat hook prerouting priority dstnat;
                    ip daddr {GATEWAY_ADDRESS} udp dport 53 dnat to {self.dns_address}
                    ip daddr {GATEWAY_ADDRESS} tcp dport 53 dnat to {self.dns_address}
                }}
                chain forward {{
                    type filter hook forward priority filter; policy drop;
                    ct state invalid drop
                    iifname "{TAP}" oifname "{TO_HUB}" accept
                    iifname "{TO_HUB}" ct state established,related accept
                }}
                chain source {{
                    type nat hook postrouting priority srcnat;
                    oifname "{TO_HUB}" masquerade
                }}
            }}
        """)

    def guard_hub(self) -> None:
        # Every outgoing packet is judged, not only a flow's first: an address may become the host's at any time.
        self._load(f"""
            table ip ramet {{
                {_REFUSE}
                set not_internet {{ type ipv4_addr; flags interval; elements = {_elements(NOT_INTERNET)} }}
                set host {{ type ipv4_addr; flags interval; }}
                chain outgoing {{
                    oifname != "{self.uplink_interface}" goto refuse
                    meta l4proto != {{ tcp, udp }} goto refuse
                    ip daddr {self.dns_address} th dport 53 accept
                    ip daddr @not_internet goto refuse
                    ip daddr @host goto refuse
                    accept
                }}
                chain forward {{
                    type filter hook forward priority filter; policy drop;
                    ct state invalid drop
                    iifname != "{self.uplink_interface}" goto outgoing
                    ct state established,related accept
                }}
                chain source {{
                    type nat hook postrouting priority srcnat;
                    oifname "{self.uplink_interface}" masquerade
                }}
            }}
        """)

    def refuse_host(self, addresses: Iterable[IPv4Network]) -> None:
        """Replace the hub's list of the host's own addresses."""
        # A Kubernetes node can hold thousands of private addresses, more than fit in an unprivileged transaction.
        public = [own for own in addresses if not any(own.subnet_of(known) for known in NOT_INTERNET)]
        script = "flush set ip ramet host\n"
        if public:
            script += f"add element ip ramet host {_elements(public)}\n"
        self._load(script)

    def _load(self, script: str) -> None:
        done = subprocess.run([self.nft, "-f", "-"], input=script, capture_output=True, text=True, env={}, check=False)
        if done.returncode != 0:
            complaint = done.stderr.strip().partition("\n")[0]
            raise requirements.nftables_unavailable(complaint or f"nft ended with status {done.returncode}")


def _elements(networks: Iterable[IPv4Network]) -> str:
    # nft refuses intervals that overlap.
    return "{ " + ", ".join(str(network) for network in collapse_addresses(networks)) + " }"
