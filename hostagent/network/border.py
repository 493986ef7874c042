"""The namespace that all slots lead to, as the helper sees it."""

from abc import ABC, abstractmethod


class Border(ABC):
    """Keeps guests from the host and from each other, and translates their addresses.

    It is made on the helper's main thread, which stays in the host's namespace. Its methods run on threads in the hub.
    """

    hub_fd: int
    slots_outlive_helper: bool

    @abstractmethod
    def guard(self) -> None:
        """Put the hub's rules in place. It comes before the first slot."""

    @abstractmethod
    def retire(self) -> None:
        """Remove the hub's rules, unless a slot still depends on them."""
