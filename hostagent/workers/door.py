"""The agent's port. A connection that begins by naming a worker goes to that one, and any other stays."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from starlette.types import ASGIApp

from hostagent.workers.crew import Crew
from ramet import service
from ramet.tasks import Background, log_failure
from ramet.traffic_wire import TO_WORKER, WORKERS_HEADER

FIRST_BYTE_S = 60
RETRY_S = 1


async def _first_byte(connection: socket.socket) -> bytes:
    """It is left to be read."""
    loop, has_come = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, has_come.set)
    try:
        await has_come.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK)


async def _named_worker(connection: socket.socket) -> int | None:
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(FIRST_BYTE_S):
        if await _first_byte(connection) != TO_WORKER:
            return None
        connection.recv(1)
        return int.from_bytes(await loop.sock_recv(connection, 1))


@asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    finish_work: Callable[[], Awaitable[None]],
    tls: ssl.SSLContext | None,
    crew: Crew,
) -> AsyncIterator[asyncio.Event]:
    """Like `service.serving`."""
    server, background = service.Server(app, headers=[(WORKERS_HEADER, str(len(crew)))]), Background()

    async def direct(connection: socket.socket) -> None:
        try:
            worker = await _named_worker(connection)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):  # A timeout too.
                return
            raise
        if worker is not None and len(crew):
            crew.pass_on(connection, worker)
        else:
            await server.take(connection, tls)

    async def accept() -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                pass
            except OSError as error:  # Mostly for want of descriptors.
                log_failure("accepting a connection", error)
                await asyncio.sleep(RETRY_S)
            else:
                background.start("taking a connection", direct(connection))

    def take_from_a_worker(connection: socket.socket) -> None:
        background.start("taking a connection", server.take(connection, None))

    listener.setblocking(False)
    listener.listen(service.BACKLOG)
    async with server.running(finish_work) as stop:
        crew.on_connection = take_from_a_worker
        background.start("accepting connections", accept())
        service.announce(stop)
        try:
            yield stop
        finally:
            crew.stop_serving()
            await background.close()
            listener.close()
