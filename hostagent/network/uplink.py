"""How slots reach the outside."""

from abc import ABC, abstractmethod


class Uplink(ABC):
    """Carries traffic between the hub, which is the namespace that every slot routes to, and the host's network.

    An uplink runs in the agent, with the agent's privileges. It enforces no policy: the hub's firewall stands before
    `connect` is called. Its own addresses must lie in a range that the firewall refuses, outside 10.128.0.0/9.
    """

    description: str
    interface: str
    """The name of its device in the hub."""
    dns_address: str
    """Where, seen from the hub, port 53 leads to the host's resolver."""

    @abstractmethod
    async def connect(self, hub_pid: int) -> None:
        """Give the network namespace of this process `interface` and a default route, and keep them working.

        Raises SetupError if this machine does not allow it. Whatever it starts must end with the agent.
        """

    @abstractmethod
    async def disconnect(self) -> None:
        """Stop all traffic. Repeatable, and safe after a failed or cancelled `connect`, which may then run again."""
