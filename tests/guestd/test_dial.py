import asyncio
import errno
import os
import socket
import struct
from contextlib import asynccontextmanager

import pytest

from hostagent.guest.streams import GuestError

HERE = ["127.0.0.2", "127.0.0.1"]


@asynccontextmanager
async def serving(handle):
    """On the second address only, so that every connection is first refused once."""
    async with await asyncio.start_server(handle, HERE[1], 0) as server:
        yield server.sockets[0].getsockname()[1]


async def read_all(stream):
    return b"".join([chunk async for chunk in stream.chunks()])


async def test_a_server_answers_after_the_client_has_finished_sending(guest):
    async def reverse(reader, writer):
        writer.write((await reader.read())[::-1])
        writer.close()

    data = os.urandom(3_000_000)
    async with serving(reverse) as port:
        with guest.dial_first(port, HERE) as stream:
            await stream.write(data)
            stream.end_input()
            assert await read_all(stream) == data[::-1]
            await stream.result()


async def test_a_client_goes_on_sending_after_the_server_has_finished(guest):
    heard = asyncio.Queue()

    async def greet(reader, writer):
        writer.write(b"hello")
        writer.write_eof()
        heard.put_nowait(await reader.read())
        writer.close()

    async with serving(greet) as port:
        with guest.dial_first(port, HERE) as stream:
            await stream.info()
            assert await read_all(stream) == b"hello"
            await stream.write(b"still here")
            await stream.finish()
        assert await heard.get() == b"still here"


async def test_a_reset_is_an_error_and_loses_nothing_sent_before_it(guest):
    async def refuse(reader, writer):
        await reader.read(1)
        writer.write(b"too large")
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()

    async with serving(refuse) as port:
        with guest.dial_first(port, HERE) as stream:
            with pytest.raises(GuestError, match="connection reset"):
                await stream.write(bytes(50_000_000))
            assert await stream.read() == (0, b"too large")
            with pytest.raises(GuestError, match="connection reset"):
                await stream.read()


async def test_a_closed_port_is_refused(guest):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(GuestError) as failure:
            await guest.dial_first(unused.getsockname()[1], HERE).info()
    assert failure.value.number == errno.ECONNREFUSED
