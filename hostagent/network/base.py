"""What the rest of the agent knows about networking."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from ramet.network_policy import NetworkPolicy

# Every guest has the same addresses, and so has its gateway. A snapshot holds them, in the guest's routes and its
# ARP cache, so they can never change.
GUEST_ADDRESS = "169.254.0.21"
GATEWAY_ADDRESS = "169.254.0.22"  # also the guest's DNS server
PREFIX_LENGTH = 30
GUEST_MAC = "02:fc:00:00:00:05"
GATEWAY_MAC = "02:fc:00:00:00:06"
TAP_NAME = "tap0"


@dataclass(frozen=True)
class Slot:
    """One sandbox's place on the network: a namespace of its own with a tap and a firewall in it."""

    index: int
    tap_fd: int | None
    """An open, non-blocking tap with no packet information and no vnet header. None when there is no network."""
    namespace: Path | None = None
    """In place of `tap_fd`: a network namespace for the VM's process to join, where any user can open TAP_NAME."""


class Network(ABC):
    """Hands out slots.

    Through a slot a guest reaches the internet and DNS, and never the host, another slot, a private range or a
    cloud's metadata service. The firewall is in place before `acquire` returns. Everything a network makes vanishes
    with the process that opened it, even after SIGKILL.
    """

    @property
    @abstractmethod
    def description(self) -> str:
        """A few words for the operator: what carries guest traffic, or why nothing does."""

    @abstractmethod
    async def acquire(self) -> Slot:
        """Return a slot that no guest has used. Safe to call concurrently and to cancel."""

    async def enforce(self, slot: Slot, policy: NetworkPolicy) -> None:
        """Replace the slot's policy, at once and for open connections too. If this raises, the old one stands."""
        raise NotImplementedError

    async def adopt(self, index: int, pid: int, policy: NetworkPolicy) -> Slot:
        """Take back the slot in whose namespace process `pid` has run since an earlier agent gave it out."""
        raise NotImplementedError

    async def reclaim(self) -> None:
        """Remove what earlier agents left and nobody adopted. Called once: after every `adopt`, before `acquire`."""
        raise NotImplementedError

    @abstractmethod
    async def release(self, slot: Slot) -> None:
        """Close the slot's tap and remove all that belongs to it. Never raises."""

    @abstractmethod
    async def close(self) -> None:
        """Release every slot and stop every helper process."""


class NoNetwork(Network):
    """Guests get a network card that is plugged into nothing."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    @property
    def description(self) -> str:
        return f"none ({self._reason})"

    async def acquire(self) -> Slot:
        return Slot(index=0, tap_fd=None)

    async def release(self, slot: Slot) -> None:
        pass

    async def close(self) -> None:
        pass
