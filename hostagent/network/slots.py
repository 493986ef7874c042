"""The helper's slots: building them, changing their policy and taking them apart.

The event loop stays in the host's network namespace, where it asks DNS servers. Whatever must happen in another
namespace runs on a thread that enters it.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from hostagent.network import conntrack, denials, dns_relay, firewall, gate, namespaces, resets, resolvers, wiring
from hostagent.network.base import GUEST_ADDRESS
from hostagent.network.border import Border
from hostagent.network.denials import Denials
from hostagent.network.dns_relay import DnsRelay
from hostagent.network.gate import Gate
from hostagent.network.plan import Plan
from ramet.errors import RametError
from ramet.network_policy import NetworkPolicy, Verdicts

T = TypeVar("T")
_Listeners = tuple[tuple[socket.socket, socket.socket], socket.socket | None]
"""For DNS, and for what the firewall refuses."""

# Not 19: a background thread holds the GIL and the kernel's routing lock at times, and urgent work waits for both.
_BACKGROUND_NICENESS = 10


@dataclass
class _Slot:
    namespace_fd: int
    relay: DnsRelay
    refusals: socket.socket | None
    gate: Gate | None = None


def _be_nice() -> None:
    os.nice(_BACKGROUND_NICENESS)


class Slots:
    """The caller keeps the calls about one slot from overlapping."""

    def __init__(self, plan: Plan, border: Border, denied: Denials) -> None:
        self._plan, self._border, self._denied = plan, border, denied
        self._slots: dict[int, _Slot] = {}
        # On Linux niceness belongs to a thread, and without privileges it cannot be taken back: hence separate pools.
        self._urgent = ThreadPoolExecutor(4)
        self._background = ThreadPoolExecutor(1, initializer=_be_nice)
        # Deleting a link mostly waits for the kernel, so several threads do it.
        self._cleaners = ThreadPoolExecutor(8, initializer=_be_nice)
        self._dialer = ThreadPoolExecutor(1)

    async def guard(self) -> None:
        await self._in_hub(self._urgent, self._border.guard)
        if listener := await self._in_hub(self._urgent, lambda: denials.listen(self._plan.log_group)):
            asyncio.get_running_loop().add_reader(listener, self._hear, listener, None)

    def _hear(self, listener: socket.socket, index: int | None) -> None:
        """`index` is None for the hub, where a packet's source tells whose it is."""
        for packet in denials.packets(listener):
            sender = self._plan.index_of(packet.source) if index is None else index
            # The rest were on their way in, or the gate's answers to the guest.
            if sender in self._slots and packet.address not in (GUEST_ADDRESS, self._plan.link(sender).slot_address):
                self._denied.add(sender, packet.protocol, packet.destination)

    def _keep(self, index: int, namespace_fd: int, listeners: _Listeners) -> None:
        dns, refusals = listeners
        self._slots[index] = _Slot(namespace_fd, DnsRelay(dns, self._plan.dns_servers), refusals)
        if refusals:
            asyncio.get_running_loop().add_reader(refusals, self._hear, refusals, index)

    async def retire(self) -> None:
        await self._in_hub(self._urgent, self._border.retire)

    async def add(self, index: int, *, urgent: bool) -> int:
        """Return the descriptor that is to hold the new slot: its namespace if it outlives us, or else its tap."""
        link, spare_resolver = self._plan.link(index), self._spare_resolver()

        def build() -> tuple[int, int, _Listeners]:
            with contextlib.ExitStack() as undo:
                wiring.enter_new_router()
                namespace_fd = namespaces.open_network_namespace()
                undo.callback(os.close, namespace_fd)
                firewall.guard_slot(self._plan, Verdicts(NetworkPolicy()), spare_resolver)
                if self._border.slots_outlive_helper:
                    wiring.add_lasting_tap()
                    holder = os.dup(namespace_fd)
                else:
                    holder = wiring.add_tap()
                undo.callback(os.close, holder)
                listeners = dns_relay.open_listeners()
                for listener in listeners:
                    undo.enter_context(listener)
                if refusals := denials.listen(self._plan.log_group):
                    undo.enter_context(refusals)
                wiring.add_link(link, self._border.hub_fd)
                undo.pop_all()
            return holder, namespace_fd, (listeners, refusals)

        holder, namespace_fd, listeners = await self._in_hub(self._urgent if urgent else self._background, build)
        self._keep(index, namespace_fd, listeners)
        return holder

    async def adopt(self, index: int, namespace: str, policy: NetworkPolicy) -> None:
        """Its rules are written anew, so that the operator's present settings hold for it too."""
        link, verdicts, spare_resolver = self._plan.link(index), Verdicts(policy), self._spare_resolver()
        namespace_fd = os.open(namespace, os.O_RDONLY)

        def take_over() -> _Listeners:
            if not wiring.is_linked(link, namespace_fd):
                raise RametError(f"The VM's network namespace is not behind {link.name}, the link of slot {index}.")
            firewall.guard_slot(self._plan, verdicts, spare_resolver)
            listeners = dns_relay.open_listeners(), denials.listen(self._plan.log_group)
            wiring.renumber(link, self._border.hub_fd)
            return listeners

        try:
            listeners = await self._in_hub(self._urgent, take_over)
        except BaseException:
            os.close(namespace_fd)
            raise
        self._keep(index, namespace_fd, listeners)
        await self._open_gate(index, verdicts)

    async def enforce(self, index: int, policy: NetworkPolicy) -> None:
        slot, verdicts = self._slots[index], Verdicts(policy)
        await self._open_gate(index, verdicts)
        await self._in(slot.namespace_fd, self._urgent, lambda: firewall.restrict_slot(verdicts))
        if slot.gate:
            slot.gate.enforce(verdicts)
        if verdicts.denied:
            # The policy stands by now, so nothing may be raised. Without this a guest fails at its next packet.
            with contextlib.suppress(OSError):
                await self._in(slot.namespace_fd, self._urgent, lambda: resets.reset_denied(verdicts))

    async def unplug(self, index: int) -> None:
        link = self._plan.link(index)

        def cut_off() -> None:
            wiring.remove_link(link.name)
            conntrack.forget(link.slot_address)

        slot = self._slots.pop(index, None)
        try:
            if slot:
                if slot.refusals:
                    asyncio.get_running_loop().remove_reader(slot.refusals)
                    slot.refusals.close()
                if slot.gate:
                    await slot.gate.close()
                await slot.relay.close()
            await self._in_hub(self._cleaners, cut_off)
        finally:
            if slot:
                os.close(slot.namespace_fd)

    async def reclaim(self) -> None:
        """Remove the links of slots that nobody adopted."""
        kept = {self._plan.link(index).name for index in self._slots}
        found = await self._in_hub(self._urgent, lambda: wiring.link_names(self._plan.link_prefix))

        async def remove(name: str) -> None:
            await self._in_hub(self._cleaners, lambda: wiring.remove_link(name))

        def is_stale(flow: conntrack.Flow) -> bool:
            index = self._plan.index_of(flow.source)
            return index is not None and index not in self._slots

        await asyncio.gather(*map(remove, found - kept))
        # Nobody waits for this, which is slow on a busy host. A new slot's own NAT keeps an old flow from its guest.
        self._cleaners.submit(self._entering, self._border.hub_fd, lambda: conntrack.forget(only_if=is_stale))

    async def _open_gate(self, index: int, verdicts: Verdicts) -> None:
        slot = self._slots[index]

        async def socket_in_slot() -> socket.socket:
            return await self._in(slot.namespace_fd, self._dialer, gate.open_outgoing)

        if verdicts.domains and slot.gate is None:
            listeners = await self._in(slot.namespace_fd, self._urgent, gate.open_listeners)
            slot.gate = Gate(
                listeners, socket_in_slot, self._plan.dns_servers, verdicts, partial(self._denied.add, index, "tcp")
            )

    def _spare_resolver(self) -> str | None:
        return resolvers.routable(self._plan.dns_servers) if self._border.slots_outlive_helper else None

    async def _in_hub(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        return await self._in(self._border.hub_fd, threads, work)

    async def _in(self, namespace_fd: int, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, self._entering, namespace_fd, work)

    def _entering(self, namespace_fd: int, work: Callable[[], T]) -> T:
        namespaces.enter_network_namespace(namespace_fd)
        try:
            return work()
        finally:  # An idle thread would keep a slot's namespace alive.
            namespaces.enter_network_namespace(self._border.hub_fd)
