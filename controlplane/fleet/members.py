"""The hosts as one control plane knows them."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum

from starlette.types import ASGIApp

from controlplane.hosts import Host
from ramet.remote_agent import NotSent
from ramet.wire import HostFacts, Report

LOCAL = "local"
"""The one host of a Ramet that is no cluster."""


class HostState(StrEnum):
    READY = "ready"
    CORDONED = "cordoned"
    """It keeps what it runs, and is given nothing new."""
    DRAINING = "draining"
    """Cordoned, and what it runs is moved away."""


@dataclass(frozen=True)
class Member:
    id: str
    state: HostState = HostState.READY
    answers: bool = True
    facts: HostFacts | None = None
    """None until its first report."""
    state_reason: str | None = None
    seen_at: int | None = None
    """When its watcher last recorded that it answers."""
    leaving: str | None = None
    """Why it is about to vanish, if it is."""

    @property
    def is_usable(self) -> bool:
        return self.answers and self.state == HostState.READY and not self.leaving


class Fleet:
    """Its hosts are the given ones, or those of a cluster, which the heartbeat keeps up to date."""

    def __init__(self, *hosts: Host, is_cluster: bool = False) -> None:
        self.is_cluster = is_cluster
        self.hosts = {host.id: host for host in hosts}
        self.members = {host.id: Member(host.id) for host in hosts}
        """A second or two old. While the database is away, as they last were."""
        self.watched = set(self.hosts)
        """Those that this replica reconciles."""
        self.replicas: frozenset[str] = frozenset()
        self.away_at: dict[str, float] = {}
        """When each host was last silent or being emptied, by the monotonic clock."""
        self.on_report: list[Callable[[Host, Report], Awaitable[None]]] = []
        """Awaited after each reconciliation of a watched host."""
        self.door: ASGIApp | None = None
        """Where hosts join."""

    def host(self, host_id: str) -> Host:
        if host_id not in self.hosts:
            raise NotSent(f"Host {host_id} is not in the cluster.")
        return self.hosts[host_id]

    def answers(self, host_id: str) -> bool:
        return host_id in self.members and self.members[host_id].answers

    def any_host(self) -> Host:
        """One that answers, for what the shared store lets any of them do."""
        answering = [member for member in self.members.values() if member.answers]
        if not answering:
            raise NotSent("No host of the cluster answers. `ramet host list` shows them.")
        return self.host(random.choice([member for member in answering if member.is_usable] or answering).id)
