"""Lets a guest reach the domains that its policy allows, on ports 80 and 443.

The firewall diverts those connections here. The gate reads the name that the client asks for, looks it up itself and
connects to that, so the address that the guest chose counts for nothing. It connects from inside the slot, where the
operator's rules and the hub's judge whatever address DNS gave.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import IPv4Address, IPv4Network

from hostagent.network import ranges, resolvers
from hostagent.network.firewall import GATE_MARK, GATE_PORTS
from hostagent.network.greetings import MAX_GREETING_BYTES, HttpGreeting, TlsGreeting
from hostagent.network.serving import Quota, Server, listen, reset_on_close, together
from ramet.network_policy import Verdicts

_QUOTA = Quota(each_guest=256, all_guests=8192)
_SETUP_TIMEOUT_S = 30.0
_CONNECT_TIMEOUT_S = 5.0
_CHUNK_BYTES = 64 * 1024


def open_listeners() -> list[socket.socket]:
    return [listen(socket.SOCK_STREAM, port) for port in GATE_PORTS]


def open_outgoing() -> socket.socket:
    """In the calling thread's namespace."""
    outgoing = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    outgoing.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, GATE_MARK)
    return outgoing


class Gate(Server):
    def __init__(
        self,
        listeners: Sequence[socket.socket],
        socket_in_slot: Callable[[], Awaitable[socket.socket]],
        dns_servers: Sequence[str],
        verdicts: Verdicts,
        on_denial: Callable[[str], None],
    ) -> None:
        super().__init__(_QUOTA)
        self._on_denial = on_denial
        self._loop = asyncio.get_running_loop()
        self._socket_in_slot, self._dns_servers, self._verdicts = socket_in_slot, dns_servers, verdicts
        self._open: dict[asyncio.Task[object], tuple[str, IPv4Address]] = {}
        for listener in listeners:
            self.keep_accepting(listener, self._carry)

    def enforce(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        for task, destination in self._open.items():
            if not self._permits(*destination):
                task.cancel()

    def _permits(self, name: str, address: IPv4Address) -> bool:
        return self._verdicts.permits_name(name) or self._verdicts.permits_address(address)

    async def _carry(self, guest: socket.socket) -> None:
        port, task = guest.getsockname()[1], asyncio.current_task()
        assert task is not None
        reset_on_close(guest, True)
        async with asyncio.timeout(_SETUP_TIMEOUT_S):
            name, greeting = await self._read_greeting(guest, port)
            if not self._verdicts.permits_name(name):
                self._on_denial(f"{name[:253].encode(errors='replace').decode() or '?'}:{port}")
                return
            server, address = await self._connect(name, port)
        with server:
            if not self._permits(name, address):  # The policy changed meanwhile.
                return
            self._open[task] = (name, address)
            try:
                reset_on_close(server, True)
                await self._loop.sock_sendall(server, greeting)
                await together(self._copy(guest, server), self._copy(server, guest))
            finally:
                del self._open[task]
            reset_on_close(server, False)
            reset_on_close(guest, False)

    async def _read_greeting(self, guest: socket.socket, port: int) -> tuple[str, bytes]:
        parser, seen = TlsGreeting() if port == 443 else HttpGreeting(), b""
        while len(seen) < MAX_GREETING_BYTES and (data := await self._loop.sock_recv(guest, _CHUNK_BYTES)):
            seen += data
            if (name := parser.feed(data)) is not None:
                return name.removesuffix("."), seen
        return "", seen

    async def _connect(self, name: str, port: int) -> tuple[socket.socket, IPv4Address]:
        for address in await _look_up(name, resolvers.current(self._dns_servers)):
            with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
                server = undo.enter_context(await self._socket_in_slot())
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await self._loop.sock_connect(server, (str(address), port))
                undo.pop_all()
                return server, address
        raise ConnectionRefusedError(name)

    async def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := await self._loop.sock_recv(source, _CHUNK_BYTES):
            await self._loop.sock_sendall(sink, data)
            await asyncio.sleep(0)  # Neither call yields while its socket is ready.
        sink.shutdown(socket.SHUT_WR)


async def _look_up(name: str, servers: Sequence[str]) -> list[IPv4Address]:
    # The import takes longer than the rest of the helper's start, and most sandboxes name no domain.
    import dns.asyncresolver
    import dns.exception

    resolver = dns.asyncresolver.Resolver(configure=False)
    resolver.nameservers = servers
    try:
        addresses = [IPv4Address(record.address) for record in await resolver.resolve(f"{name}.", "A")]
    except dns.exception.DNSException:
        return []
    # These would not leave the slot, and so never meet the firewall.
    return [address for address in addresses if not ranges.within(IPv4Network(address), ranges.NEVER)]
