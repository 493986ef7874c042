"""The hub of the rootless uplink: a namespace of its own, inside a user namespace, from which slirp4netns leads out."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network
from queue import SimpleQueue

from hostagent.network import namespaces, nft, ranges, requirements, wiring
from hostagent.network.border import Border
from hostagent.network.fatal import start_vital_thread
from hostagent.network.host_addresses import follow_host_addresses
from hostagent.network.plan import Plan


class PrivateBorder(Border):
    slots_outlive_helper = False

    def __init__(self, plan: Plan, uplink_interface: str) -> None:
        self._plan, self._uplink = plan, uplink_interface
        self._changes: SimpleQueue[frozenset[IPv4Network]] = SimpleQueue()
        try:
            namespaces.enter_new_user_namespace()
            with ThreadPoolExecutor(1) as thread:  # It cannot come back to the host's namespace.
                self.hub_fd = thread.submit(_make_hub).result()
        except OSError as error:
            raise requirements.namespaces_forbidden(error) from error
        # A thread keeps the network namespace that it was started in.
        start_vital_thread(self._watch_host)

    def guard(self) -> None:
        # Every outgoing packet is judged, not only a flow's first: an address may become the host's at any time.
        nft.load(f"""
            table ip ramet {{
                {nft.refuse(self._plan.log_group, nft.HUB_LOGS_PER_S)}
                set host {{ type ipv4_addr; flags interval; }}
                chain input {{
                    type filter hook input priority filter; policy drop;
                    goto refuse
                }}
                chain outgoing {{
                    oifname != "{self._uplink}" goto refuse
                    {nft.rules_for((service for service in self._plan.allow if service.is_one_address), "accept")}
                    ip daddr @host goto refuse
                    accept
                }}
                chain forward {{
                    type filter hook forward priority filter; policy drop;
                    ct state invalid drop
                    iifname != "{self._uplink}" goto outgoing
                    ct state established,related accept
                }}
                chain source {{
                    type nat hook postrouting priority srcnat;
                    oifname "{self._uplink}" masquerade
                }}
            }}
        """)
        self._refuse(self._changes.get())
        start_vital_thread(self._follow_changes)

    def retire(self) -> None:
        pass  # The hub goes with the helper.

    def _watch_host(self) -> None:
        for addresses in follow_host_addresses():
            self._changes.put(addresses)

    def _follow_changes(self) -> None:
        while True:
            self._refuse(self._changes.get())

    def _refuse(self, host_addresses: Iterable[IPv4Network]) -> None:
        nft.load(nft.refill("ip ramet host", [own for own in host_addresses if self._passes_slots(own)]))

    def _passes_slots(self, network: IPv4Network) -> bool:
        # A Kubernetes node can hold thousands of private addresses, more than fit in an unprivileged transaction.
        is_opened = any(network.overlaps(service.network) for service in self._plan.allow)
        return is_opened or not ranges.within(network, ranges.NEVER + ranges.METADATA + ranges.PRIVATE)


def _make_hub() -> int:
    namespaces.enter_new_network_namespace()
    wiring.make_router()
    os.close(wiring.open_tun())  # The uplink needs it first, and would explain its absence less well.
    return namespaces.open_network_namespace()
