"""The hub of the veth uplink: the host's own namespace, with an nftables table for this home's links alone."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network
from pathlib import Path

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkDumpInterrupted

from hostagent.network import firewall, namespaces, netlink, nft, requirements, wiring
from hostagent.network.border import Border
from hostagent.network.fatal import start_vital_thread
from hostagent.network.host_addresses import await_change
from hostagent.network.plan import LINK_PREFIX, Plan
from ramet.errors import SetupError
from ramet.network_policy import NetworkPolicy, Verdicts

_MAIN_TABLE = 254
_NFNLGRP_NFTABLES = 7
_CHECK_INTERVAL_S = 0.2


class HostBorder(Border):
    """Making one changes nothing on the host, so `ramet doctor` can do it beside a running agent."""

    slots_outlive_helper = True

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._table = f"inet ramet_{plan.tag}"
        self._changing = threading.Lock()
        self._retired = False
        self.hub_fd = namespaces.open_network_namespace()
        try:
            namespaces.enter_network_namespace(self.hub_fd)
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._rehearse).result()
        except PermissionError as error:
            raise requirements.not_root() from error
        if Path("/proc/sys/net/ipv4/ip_forward").read_text().strip() == "0":
            raise requirements.not_forwarding()
        self._check_pool_is_free()

    def guard(self) -> None:
        self._load()
        start_vital_thread(self._keep_guarded)

    def retire(self) -> None:
        with self._changing:
            self._retired = True
            if not wiring.link_names(self._plan.link_prefix):
                nft.load(nft.without(self._table))

    def _load(self) -> None:
        ours = f'"{self._plan.link_prefix}*"'
        # Each chain accepts by default, which leaves the last word to the operator's own tables. The host is told from
        # the rest before any destination NAT, with which Docker turns a port of the host into another address.
        nft.load(f"""
            {nft.without(self._table)}
            table {self._table} {{
                {nft.refuse(self._plan.log_group, nft.HUB_LOGS_PER_S)}
                chain from_slots {{
                    meta nfproto != ipv4 drop
                    ct state invalid drop
                    {nft.rules_for((service for service in self._plan.allow if service.is_one_address), "accept")}
                    fib daddr type != unicast goto refuse
                }}
                chain screen {{
                    type filter hook prerouting priority mangle;
                    iifname {ours} goto from_slots
                }}
                chain forward {{
                    type filter hook forward priority filter;
                    iifname "{LINK_PREFIX}*" oifname "{LINK_PREFIX}*" goto refuse
                    oifname {ours} ct state != {{ established, related }} drop
                }}
                chain source {{
                    type nat hook postrouting priority srcnat;
                    meta nfproto ipv4 iifname {ours} masquerade
                }}
            }}
        """)

    def _keep_guarded(self) -> None:
        """Reloading a host's firewall often begins with `flush ruleset`, which takes this table too."""
        with netlink.connect() as events:
            events.bind((0, 1 << (_NFNLGRP_NFTABLES - 1)))
            while True:
                with self._changing:
                    if not self._retired and not nft.has_rules(f"{self._table} screen"):
                        self._load()
                time.sleep(_CHECK_INTERVAL_S)  # Some hosts change their rules all the time.
                await_change(events)

    def _rehearse(self) -> None:
        """Build a slot on a stand-in for the host, to learn now what the kernel lacks."""
        with contextlib.ExitStack() as held:  # A namespace that the thread leaves would vanish with its links.
            wiring.enter_new_router()
            held.callback(os.close, stand_in := namespaces.open_network_namespace())
            self._load()
            wiring.enter_new_router()
            held.callback(os.close, namespaces.open_network_namespace())
            firewall.guard_slot(self._plan, Verdicts(NetworkPolicy()), self._plan.link(0).hub_address)
            wiring.add_lasting_tap()
            wiring.add_link(self._plan.link(0), stand_in)

    def _check_pool_is_free(self) -> None:
        pool = self._plan.pool
        names = dict(socket.if_nameindex())
        for network, interface, is_direct in _routes():
            name = names.get(interface)
            # A wider route through a gateway, such as the default one, says nothing about which addresses are in use.
            clashes = network.subnet_of(pool) or (is_direct and network.overlaps(pool) and network.prefixlen > 1)
            if name and clashes and not name.startswith(self._plan.link_prefix):
                user = "another Ramet home" if name.startswith(LINK_PREFIX) else "the host"
                raise SetupError(
                    f"RAMET_ADDRESS_POOL={pool} overlaps {network} on {name}, which {user} uses; choose another range"
                )


def _routes() -> list[tuple[IPv4Network, int, bool]]:
    while True:
        try:
            with IPRoute(groups=0, strict_check=True) as kernel:
                return [
                    (
                        IPv4Network((route.get("RTA_DST") or 0, route["dst_len"])),
                        route.get("RTA_OIF"),
                        route.get("RTA_GATEWAY") is None,
                    )
                    for route in kernel.route("dump", family=socket.AF_INET, table=_MAIN_TABLE)
                ]
        except NetlinkDumpInterrupted:
            continue  # The list changed while it was being read.
