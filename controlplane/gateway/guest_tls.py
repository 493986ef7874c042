"""TLS over a tunnel, for a server in a sandbox that speaks HTTPS itself."""

import asyncio
import ssl
from functools import cache

from controlplane.gateway.tunnel import Tunnel
from ramet.traffic_wire import PortFailed

READ_BYTES = 16 * 1024
HANDSHAKE_TIMEOUT_S = 60


@cache
def _context() -> ssl.SSLContext:
    """The tunnel already says who the peer is, and its certificate is as a rule self-signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    return context


class TlsTunnel:
    """Reads and writes as a Tunnel does, once `shake_hands` has returned."""

    def __init__(self, tunnel: Tunnel, server_name: str) -> None:
        self._tunnel = tunnel
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context().wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)

    async def _fill(self) -> bool:
        self._incoming.write(data := await self._tunnel.read())
        return bool(data)

    async def shake_hands(self) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await self._shake_hands()
        except TimeoutError:
            raise PortFailed(f"The server in the sandbox did not answer TLS in {HANDSHAKE_TIMEOUT_S} s.") from None

    async def _shake_hands(self) -> None:
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._tunnel.write(self._outgoing.read())
                if await self._fill():
                    continue
                cause = "it hung up"
            except ssl.SSLError as error:
                cause = error.reason
            raise PortFailed(f"The port is one of the sandbox's https_ports, but its server speaks no TLS: {cause}.")

    async def read(self) -> bytes:
        while True:
            try:
                return self._tls.read(READ_BYTES)
            except ssl.SSLWantReadError:
                if not await self._fill():  # Many servers close without TLS's own goodbye.
                    return b""
            except ssl.SSLZeroReturnError:
                return b""
            except ssl.SSLError as error:
                raise PortFailed(f"TLS with the server in the sandbox failed: {error.reason}.") from None

    async def write(self, data: bytes, *, last: bool = False) -> None:
        try:
            self._tls.write(data)
        except ssl.SSLError:
            return
        await self._tunnel.write(self._outgoing.read(), last=last)
