"""`ramet port-forward`: one upgraded connection to the gateway for each that it accepts."""

import asyncio
import base64
import secrets
from contextlib import AsyncExitStack, suppress
from functools import partial

import httpcore
import httpx

from ramet.errors import RametError, SetupError
from ramet.progress import complain
from ramet.remote.api import error_of, http_options, no_answer
from ramet.remote.inside import Inside
from ramet.traffic_wire import RAW_PORT_PREFIX, Carries, frame

CHUNK_BYTES = 64 * 1024
_BROKEN = (OSError, httpcore.NetworkError)


async def _inward(reader: asyncio.StreamReader, gateway: httpcore.AsyncNetworkStream) -> None:
    with suppress(*_BROKEN):
        while data := await reader.read(CHUNK_BYTES):
            await gateway.write(frame(Carries.DATA, data))
    with suppress(*_BROKEN):
        await gateway.write(frame(Carries.DATA, b""))


async def _outward(gateway: httpcore.AsyncNetworkStream, writer: asyncio.StreamWriter) -> None:
    with suppress(*_BROKEN):
        while data := await gateway.read(CHUNK_BYTES):
            writer.write(data)
            await writer.drain()


async def _carry(
    http: httpx.AsyncClient, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    # Proxies pass on no other upgrade than a WebSocket's.
    key = base64.b64encode(secrets.token_bytes(16)).decode()
    headers = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13", "sec-websocket-key": key}
    try:
        async with http.stream("GET", f"{RAW_PORT_PREFIX}{port}", headers=headers) as response:
            if response.status_code != 101:
                await response.aread()
                raise error_of(response)
            inward = asyncio.create_task(_inward(reader, response.extensions["network_stream"]))
            try:
                await _outward(response.extensions["network_stream"], writer)
            finally:
                inward.cancel()
    except httpx.TransportError as cause:
        complain(no_answer(str(http.base_url), cause))
    except RametError as error:
        complain(error)
    except asyncio.CancelledError:
        pass  # By Ctrl-C. asyncio would print a traceback for each open connection.
    finally:
        writer.close()


async def _serve(inside: Inside, bind: str, ports: list[tuple[int, int]]) -> None:
    async with AsyncExitStack() as stack:
        http = httpx.AsyncClient(headers=inside.headers, timeout=90, **http_options(inside.url))
        await stack.enter_async_context(http)
        for local, port in ports:
            try:
                server = await asyncio.start_server(partial(_carry, http, port), bind, local)
            except OSError as error:
                raise SetupError(f"Cannot listen on {bind} port {local}: {error.strerror}. Try 0:{port}.") from None
            stack.callback(server.close)
            print(f"{bind}:{server.sockets[0].getsockname()[1]} -> {inside.sandbox_id}:{port}", flush=True)
        await asyncio.Event().wait()


def forward(inside: Inside, bind: str, ports: list[tuple[int, int]]) -> None:
    """`ports` are pairs of a local one and the sandbox's."""
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(inside, bind, ports))
