"""The channel between an agent and a worker, and what a worker lets a guest send through it."""

import asyncio
import os
import socket

import pytest

from hostagent.guest.frames import MAX_PAYLOAD, Frame, Kind, ProtocolError
from hostagent.workers.calls import AGENTS_STREAMS
from hostagent.workers.channel import CONGESTED_BYTES, Channel
from hostagent.workers.tenant import SharedGuest
from ramet.blame import End
from ramet.errors import Busy, SandboxGone


class Far:
    def __init__(self):
        self.heard, self.is_waiting, self.was_cancelled = [], asyncio.Event(), asyncio.Event()

    def hear(self, value):
        self.heard.append(value)

    async def echo(self, value):
        if isinstance(value, Exception):
            raise value
        return value

    async def wait(self):
        self.is_waiting.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.was_cancelled.set()


@pytest.fixture
async def ends():
    far, lost, (one, other) = Far(), asyncio.Event(), socket.socketpair()
    near, back = Channel(one, None, lost.set), Channel(other, far, lambda: None)
    yield near, back, far, lost
    await near.close()
    await back.close()


async def test_sockets_and_large_messages_arrive_in_order_and_each_with_its_own(ends):
    near, _, far, _ = ends
    large = os.urandom(1 << 20)
    for number in range(300):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(b"%d" % number)
            near.tell(Far.hear, (theirs, large if number % 100 == 0 else b""))
    await near.ask(Far.echo, None)
    assert [each.recv(8) for each, _ in far.heard] == [b"%d" % number for number in range(300)]
    assert [data for _, data in far.heard if data] == [large] * 3
    for each, _ in far.heard:
        each.close()


async def test_an_error_keeps_its_kind_and_a_cancellation_reaches_the_other_side(ends):
    near, _, far, _ = ends
    with pytest.raises(SandboxGone, match="it fell over") as raised:
        await near.ask(Far.echo, SandboxGone("it fell over", End.VM_LOST))
    assert raised.value.end == End.VM_LOST
    asking = asyncio.create_task(near.ask(Far.wait))
    await far.is_waiting.wait()
    asking.cancel()
    await asyncio.wait_for(far.was_cancelled.wait(), 60)


async def test_nobody_waits_for_a_side_that_has_gone(ends):
    near, back, far, lost = ends
    asking = asyncio.create_task(near.ask(Far.wait))
    await far.is_waiting.wait()
    await back.close()
    for question in (asking, near.ask(Far.echo, 1)):
        with pytest.raises(Busy):
            await question
    assert lost.is_set()


async def test_a_guest_cannot_fill_a_worker_with_frames_for_an_agent_that_is_not_reading():
    ours, unread = socket.socketpair()
    channel = Channel(ours, None, lambda: None)
    guest, stream, payload = SharedGuest(channel, 0), AGENTS_STREAMS | 1, bytes(MAX_PAYLOAD)

    async def flood():
        for _ in range(2 * CONGESTED_BYTES // MAX_PAYLOAD):
            guest._receive(Frame(Kind.INFO, stream, payload))
            await asyncio.sleep(0)

    await flood()
    assert not channel.is_congested, "frames for a stream that the agent never opened are dropped"
    guest.send_for_agent(Kind.OPEN, stream, b"")
    with pytest.raises(ProtocolError):
        await flood()
    await channel.close()
    unread.close()
