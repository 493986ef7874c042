"""What the rest of the agent knows about networking."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hostagent.network.messages import Denial
from ramet.network_policy import NetworkPolicy
from ramet.tasks import Quiet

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
    """In place of `tap_fd`: a network namespace for the VM's process to join, where it opens TAP_NAME.

    A process that is not root needs `ownership.give_tap_to` first.
    """


class Network(ABC):
    """Hands out slots.

    Through a fresh slot a guest reaches the internet and DNS, and never the host, another slot, a private range or a
    cloud's metadata service. The firewall is in place before `acquire` returns.
    """

    outlives_agent: bool = False
    """Whether a running VM keeps what its slot gave it when the agent ends, so that the next can `adopt` the slot.

    If not, everything that the network made vanishes with the process that opened it, even after SIGKILL.
    """
    quiet = Quiet(0)
    """Its user may put its own here, to hold back work on spare slots."""

    @property
    @abstractmethod
    def description(self) -> str:
        """A few words for the operator: what carries guest traffic, or why nothing does."""

    @abstractmethod
    async def acquire(self) -> Slot:
        """Return a slot that no guest has used, with the default policy. Safe to call concurrently and to cancel."""

    @abstractmethod
    async def enforce(self, slot: Slot, policy: NetworkPolicy) -> None:
        """Replace the slot's policy, at once and for open connections too. If this raises, the old one stands.

        It costs nothing if the slot has that policy already.
        """

    def watch(self, slot: Slot, on_denial: Callable[[Denial], None]) -> None:  # noqa: B027
        """Tell of the connections that its guest is refused. The last may be told after the slot's release."""

    @abstractmethod
    async def adopt(self, index: int, pid: int, policy: NetworkPolicy) -> Slot:
        """Take back the slot in whose namespace process `pid` has run since an earlier agent gave it out.

        Raises a RametError if that slot is no more, as is always so without `outlives_agent`.
        """

    @abstractmethod
    async def reclaim(self) -> None:
        """Remove what earlier agents left and nobody adopted. Called once: after every `adopt`, before `acquire`."""

    @abstractmethod
    async def release(self, slot: Slot) -> None:
        """Close the slot's tap and remove all that belongs to it. Never raises."""

    @abstractmethod
    async def close(self) -> None:
        """Release every slot and stop every helper process. After `detach` it does nothing."""

    async def detach(self) -> None:
        """Like `close`, but slots in use stay for the next agent if the network `outlives_agent`."""
        await self.close()


class NoNetwork(Network):
    """Guests get a network card that is plugged into nothing, which satisfies every restriction."""

    outlives_agent = True

    def __init__(self, reason: str) -> None:
        self._reason = reason

    @property
    def description(self) -> str:
        return f"none ({self._reason})"

    async def acquire(self) -> Slot:
        return Slot(index=0, tap_fd=None)

    async def enforce(self, slot: Slot, policy: NetworkPolicy) -> None:
        pass

    async def adopt(self, index: int, pid: int, policy: NetworkPolicy) -> Slot:
        return Slot(index=0, tap_fd=None)

    async def reclaim(self) -> None:
        pass

    async def release(self, slot: Slot) -> None:
        pass

    async def close(self) -> None:
        pass
