"""Any TCP between a client and a sandbox's port, over an upgraded connection.

The client's bytes come in frames, of which an empty one ends its input: TLS and most proxies pass on no half-close.
The server's go back as they are.
"""

import asyncio
from contextlib import suppress

from starlette.types import Receive, Send

from controlplane.gateway.tunnel import Tunnel
from ramet.errors import RametError
from ramet.traffic_wire import FRAME


async def _inward(tunnel: Tunnel, receive: Receive) -> None:
    """Returns when the client hangs up."""
    unread, owed = b"", 0
    while (message := await receive())["type"] == "http.request":
        unread += message["body"]
        while unread if owed else len(unread) >= FRAME.size:
            if owed:
                data, unread = unread[:owed], unread[owed:]
                owed -= len(data)
                await tunnel.write(data)
            else:
                owed, unread = FRAME.unpack_from(unread)[1], unread[FRAME.size :]
                await tunnel.write(b"", last=not owed)


async def _outward(tunnel: Tunnel, send: Send) -> None:
    with suppress(RametError):  # The client sees its connection end.
        while data := await tunnel.read():
            await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


async def carry(tunnel: Tunnel, receive: Receive, send: Send) -> None:
    headers = [(b"connection", b"upgrade"), (b"upgrade", b"websocket")]
    await send({"type": "http.response.start", "status": 101, "headers": headers})
    ways = [asyncio.create_task(_inward(tunnel, receive)), asyncio.create_task(_outward(tunnel, send))]
    try:
        await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for way in ways:
            way.cancel()
