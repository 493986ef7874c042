"""Running nft, and the phrases that every ruleset uses."""

import subprocess
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from ipaddress import IPv4Network, collapse_addresses

from hostagent.network import requirements
from hostagent.network.plan import Service
from hostagent.programs import find

SLOT_LOGS_PER_S = 20
HUB_LOGS_PER_S = 1000


@cache
def can_log() -> bool:
    """The kernel needs nft_log and nfnetlink_log. Without them guests are refused all the same."""
    return _run("table ip ramet_probe { chain probe { log group 1; }; }", "--check").returncode == 0


def refuse(log_group: int, logs_per_s: int) -> str:
    """The chain of that name. A refusal, unlike silence, makes a program fail at once."""
    log = f"limit rate {logs_per_s}/second burst {5 * logs_per_s} packets log group {log_group}"
    return f"""
        chain refuse {{
            {log if can_log() else ""}
            meta l4proto tcp reject with tcp reset
            reject with icmp type admin-prohibited
        }}
    """


def program() -> str:
    return find("nft", package="nftables")


def load(script: str) -> None:
    """Apply a script to the calling thread's network namespace, whole or not at all."""
    done = _run(script)
    if done.returncode != 0:
        complaint = done.stderr.strip().partition("\n")[0]
        raise requirements.nftables_unavailable(complaint or f"nft ended with status {done.returncode}")


def has_rules(chain: str) -> bool:
    return "goto" in _run(f"list chain {chain}").stdout


def without(table: str) -> str:
    """Deletes a table that may not exist."""
    return f"add table {table}\ndelete table {table}\n"


def elements(networks: Iterable[IPv4Network]) -> str:
    # nft refuses intervals that overlap.
    return "{ " + ", ".join(str(network) for network in collapse_addresses(networks)) + " }"


def refill(name: str, networks: list[IPv4Network]) -> str:
    return f"flush set {name}\n" + (f"add element {name} {elements(networks)}\n" if networks else "")


def rules_for(services: Iterable[Service], verdict: str) -> str:
    by_port: defaultdict[int | None, list[IPv4Network]] = defaultdict(list)
    for service in services:
        by_port[service.port].append(service.network)
    return "\n".join(
        f"ip daddr {elements(networks)} {f'meta l4proto {{ tcp, udp }} th dport {port}' if port else ''} {verdict}"
        for port, networks in by_port.items()
    )


def _run(script: str, *options: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [program(), *options, "-f", "-"], input=script, capture_output=True, text=True, env={}, check=False
    )
