"""A slot's nftables rules: who may speak, what the operator lets any guest reach, and the sandbox's own policy.

They sit in the slot's namespace, so they last as long as the VM does, whatever happens to the agent or the host's
firewall. What only the hub can know, which addresses are the host's, is judged there.
"""

from hostagent.network import nft, ranges
from hostagent.network.base import GATEWAY_ADDRESS, GUEST_ADDRESS, TAP_NAME
from hostagent.network.plan import Plan
from ramet.network_policy import Verdicts

TO_HUB = "hub"
GATE_PORTS = (80, 443)
GATE_MARK = 1
"""On the gate's own connections. Setting a mark takes a privilege that a VM's process in the namespace lacks."""
STRAY_MARK = 2
"""On a segment that poses as a server's. If it were tracked, NAT would give it another port."""

# The host tracks every guest's flows in one table, which one guest must not fill.
MAX_FLOWS = 8192
MAX_NEW_FLOWS_PER_S = 1000

_TABLE = "ip ramet"


def guard_slot(plan: Plan, verdicts: Verdicts, spare_resolver: str | None) -> None:
    """Replace all the rules of the calling thread's namespace. `spare_resolver` is asked when no relay listens."""
    to_dns = f"ip daddr {GATEWAY_ADDRESS} meta l4proto {{ tcp, udp }} th dport 53"
    spare = f"{to_dns} socket wildcard 0 accept\n{to_dns} dnat to {spare_resolver}" if spare_resolver else ""
    # A refusal of a forged packet would go to the forged address, so those are dropped. IP options are dropped because
    # a source route changes the destination after the rules have judged it. NAT skips invalid packets.
    # Every packet is judged, not only a flow's first, so that a new policy holds for open connections.
    nft.load(f"""
        {nft.without(_TABLE)}
        table {_TABLE} {{
            {nft.refuse(plan.log_group, nft.SLOT_LOGS_PER_S)}
            set allowed {{ type ipv4_addr; flags interval; }}
            set denied {{ type ipv4_addr; flags interval; }}
            chain dns {{ }}
            chain to_gate {{ }}
            chain operator {{
                meta l4proto != {{ tcp, udp }} goto refuse
                ip daddr {nft.elements([*ranges.NEVER, plan.pool])} goto refuse
                {nft.rules_for(plan.deny, "goto refuse")}
                {nft.rules_for((service for service in plan.allow if service.is_one_address), "accept")}
                ip daddr {nft.elements(ranges.METADATA)} goto refuse
                {nft.rules_for((service for service in plan.allow if not service.is_one_address), "accept")}
                ip daddr {nft.elements(ranges.PRIVATE)} goto refuse
                accept
            }}
            chain screen {{
                type filter hook prerouting priority raw;
                iifname "{TAP_NAME}" ip saddr != {GUEST_ADDRESS} drop
                iifname "{TAP_NAME}" ip hdrlength != 5 drop
            }}
            chain pace {{
                type filter hook prerouting priority mangle;
                iifname "{TAP_NAME}" ct state new \\
                    limit rate over {MAX_NEW_FLOWS_PER_S}/second burst {2 * MAX_NEW_FLOWS_PER_S} packets drop
            }}
            chain divert {{
                type nat hook prerouting priority dstnat;
                iifname != "{TAP_NAME}" accept
                {spare}
                jump to_gate
            }}
            chain input {{
                type filter hook input priority filter; policy drop;
                iifname "lo" accept
                iifname "{TAP_NAME}" {to_dns} goto dns
                iifname "{TAP_NAME}" ct status dnat accept
                iifname "{TO_HUB}" ct state established,related accept
                goto refuse
            }}
            chain from_guest {{
                ct state new ct count over {MAX_FLOWS} goto refuse
                ct status dnat goto dns
                ip daddr @denied ip daddr != @allowed goto refuse
                ct state invalid drop
                goto operator
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop;
                iifname "{TAP_NAME}" goto from_guest
                ct state related accept
                ct status dnat accept
                ip saddr @denied ip saddr != @allowed goto refuse
                ct state established accept
            }}
            chain untrack {{
                type filter hook output priority raw;
                meta mark {STRAY_MARK} notrack
            }}
            chain output {{
                type filter hook output priority filter;
                oifname "{TO_HUB}" meta mark {GATE_MARK} goto operator
                oifname "{TO_HUB}" ct state new goto refuse
            }}
            chain source {{
                type nat hook postrouting priority srcnat;
                oifname "{TO_HUB}" masquerade
            }}
        }}
        {_policy(verdicts)}
    """)


def restrict_slot(verdicts: Verdicts) -> None:
    """Replace the sandbox's own policy in the calling thread's namespace."""
    nft.load(_policy(verdicts))


def _policy(verdicts: Verdicts) -> str:
    ports = ", ".join(map(str, GATE_PORTS))
    to_gate = f"add rule {_TABLE} to_gate ip daddr != @allowed tcp dport {{ {ports} }} redirect"
    return f"""
        {nft.refill(f"{_TABLE} allowed", verdicts.allowed)}
        {nft.refill(f"{_TABLE} denied", verdicts.denied)}
        flush chain {_TABLE} dns
        add rule {_TABLE} dns {"accept" if verdicts.permits_dns else "goto refuse"}
        flush chain {_TABLE} to_gate
        {to_gate if verdicts.domains else ""}
    """
