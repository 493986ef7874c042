"""How a private hub reaches the outside."""

from abc import ABC, abstractmethod


class Uplink(ABC):
    """Carries traffic between the hub, which is the namespace that every slot routes to, and the host's network.

    An uplink runs in the agent, with the agent's privileges. It enforces no policy: the firewalls stand before any
    slot exists. Its own addresses must lie in `ranges.NEVER`.
    """

    description: str
    interface: str
    """The name of its device in the hub."""

    @abstractmethod
    async def connect(self, helper_pid: int, hub: str) -> None:
        """Give the namespace at the path `hub` the device `interface` and a default route, and keep them working.

        Raises SetupError if this machine does not allow it. Whatever it starts must end with the agent.
        """

    @abstractmethod
    async def disconnect(self) -> None:
        """Stop all traffic. Repeatable, and safe after a failed or cancelled `connect`, which may then run again."""
