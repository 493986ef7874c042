"""Answers a guest's DNS queries by asking from the host's own namespace, where even a loopback resolver is in reach."""

import asyncio
import socket
from collections.abc import Sequence

from hostagent.network import resolvers
from hostagent.network.serving import Quota, Server, listen

_QUOTA = Quota(each_guest=128, all_guests=8192)
_HEADER_BYTES = 12
_MAX_QUERY_BYTES = 1500
_MAX_ANSWER_BYTES = 65535
_NEXT_SERVER_AFTER_S = 1.0
_TIMEOUT_S = 10.0


def open_listeners() -> tuple[socket.socket, socket.socket]:
    return listen(socket.SOCK_DGRAM, 53), listen(socket.SOCK_STREAM, 53)


class DnsRelay(Server):
    def __init__(self, listeners: tuple[socket.socket, socket.socket], dns_servers: Sequence[str]) -> None:
        super().__init__(_QUOTA)
        self._loop = asyncio.get_running_loop()
        self._dns_servers = dns_servers
        self._datagrams, streams = listeners
        self.keep_receiving(self._datagrams, self._receive_datagram)
        self.keep_accepting(streams, self._serve_stream)

    async def _receive_datagram(self) -> None:
        query, client = await self._loop.sock_recvfrom(self._datagrams, _MAX_QUERY_BYTES)

        async def answer() -> None:
            self._datagrams.sendto(await self._answer(query, socket.SOCK_DGRAM), client)

        self.start(answer)

    async def _serve_stream(self, client: socket.socket) -> None:
        while True:
            async with asyncio.timeout(2 * _TIMEOUT_S):
                query = await _read_message(client, _MAX_QUERY_BYTES)
                await _write_message(client, await self._answer(query, socket.SOCK_STREAM))

    async def _answer(self, query: bytes, kind: socket.SocketKind) -> bytes:
        """The first answer that comes. A server is asked once those before it have failed or been slow."""
        # A resolver may trust its own host with more than look-ups, such as updates.
        if len(query) < _HEADER_BYTES or query[2] & 0xF8:
            raise ConnectionAbortedError("not a standard query")
        servers = list(resolvers.current(self._dns_servers))
        asked: set[asyncio.Task[bytes | None]] = set()
        try:
            while servers or asked:
                if servers:
                    asked.add(asyncio.create_task(_ask(servers.pop(0), query, kind)))
                patience_s = _NEXT_SERVER_AFTER_S if servers else None
                done, asked = await asyncio.wait(asked, timeout=patience_s, return_when=asyncio.FIRST_COMPLETED)
                if answer := next(filter(None, (task.result() for task in done)), None):
                    return answer
        finally:
            for task in asked:
                task.cancel()
        return query[:2] + bytes([query[2] | 0x80, 0x82]) + query[4:]  # SERVFAIL, so that the guest does not wait


async def _ask(server: str, query: bytes, kind: socket.SocketKind) -> bytes | None:
    loop = asyncio.get_running_loop()
    try:
        family, *_, address = socket.getaddrinfo(server, 53, type=kind, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family, kind | socket.SOCK_NONBLOCK) as upstream:
            async with asyncio.timeout(_TIMEOUT_S):
                await loop.sock_connect(upstream, address)
                if kind == socket.SOCK_DGRAM:
                    upstream.send(query)
                    return await loop.sock_recv(upstream, _MAX_ANSWER_BYTES)
                await _write_message(upstream, query)
                return await _read_message(upstream, _MAX_ANSWER_BYTES)
    except OSError:
        return None


async def _write_message(stream: socket.socket, message: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(stream, len(message).to_bytes(2) + message)


async def _read_message(stream: socket.socket, limit: int) -> bytes:
    size = int.from_bytes(await _read_exactly(stream, 2))
    if size > limit:
        raise ConnectionAbortedError("too long")
    return await _read_exactly(stream, size)


async def _read_exactly(stream: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(stream, size - len(data))
        if not more:
            raise ConnectionResetError
        data += more
    return data
