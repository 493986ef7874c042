"""The host's link against the real guestd, over connections that drop at any byte."""

import asyncio
import random
import socket
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from hostagent.guest import frames
from hostagent.guest.client import Op, Selector
from hostagent.guest.frames import text, u32
from hostagent.guest.streams import GuestFault


class Saboteur:
    """Dials guestd through a relay that cuts each connection after so many bytes in one direction."""

    def __init__(self, daemon, cuts):
        self._daemon, self.cuts, self._relays = daemon, list(cuts), []

    async def dial(self):
        near, far = socket.socketpair()
        ends = [await asyncio.open_unix_connection(sock=sock) for sock in (far, await self._daemon.dial())]
        direction, budget = self.cuts.pop(0) if self.cuts else (None, 0)

        async def relay(side):
            left = budget if side == direction else float("inf")
            with suppress(ConnectionError):
                while left and (data := await ends[side][0].read(min(left, 65536))):
                    left -= len(data)
                    ends[1 - side][1].write(data)
                    await ends[1 - side][1].drain()
            for _, writer in ends:
                writer.close()

        self._relays += [asyncio.create_task(relay(side)) for side in (0, 1)]
        return near

    async def finished(self):
        await asyncio.gather(*self._relays)


# Towards the guest, every connection begins with the padding. The interesting cuts lie just past it.
cuts = st.tuples(st.just(0), st.integers(-50, 90_000).map(lambda n: len(frames.PADDING) + n)) | st.tuples(
    st.sampled_from([0, 1]), st.integers(0, 200) | st.integers(0, 90_000)
)


@settings(max_examples=60)
@given(st.lists(cuts, min_size=1, max_size=8), st.integers(0, 2**32))
def test_streams_lose_and_repeat_nothing_wherever_the_link_drops(daemon, planned_cuts, seed):
    # The payload holds whole frames, which must never be taken for real ones.
    decoy = frames.encode(frames.Frame(frames.Kind.HELLO, payload=bytes(range(20))), 0)
    data = (random.Random(seed).randbytes(1000) + decoy) * 800

    async def scenario():
        saboteur = Saboteur(daemon, planned_cuts)
        async with daemon.session(saboteur.dial) as guest:
            process = guest.spawn(daemon.command("cat; echo done >&2", stdin=True))
            selector = Selector((await process.info()).u32())

            async def feed():
                with guest.stdin(selector) as stdin:
                    await stdin.write(data)
                    await stdin.finish()
                await guest.close_stdin(selector)

            (out, err, end), _ = await asyncio.gather(daemon.finish(process), feed())
        await saboteur.finished()
        assert (out == data, err, end.code, saboteur.cuts) == (True, b"done\n", 0, [])

    asyncio.run(scenario())


async def test_a_hello_that_completes_a_torn_frame_is_sent_again(daemon):
    async with daemon.session() as guest:
        await guest.ping()
    with await daemon.dial() as torn:
        torn.sendall(frames.encode(frames.Frame(frames.Kind.DATA, payload=bytes(5000)), 0)[:100])
        await asyncio.sleep(0.1)
    await guest.link.connect(daemon.dial, maybe_torn=False)
    assert await guest.processes() == []
    guest.link.close()


async def test_a_new_session_keeps_processes_and_drops_streams(daemon, tmp_path):
    async with daemon.session() as parent:
        pid = (await parent.spawn(daemon.command("read line; echo $line", stdin=True)).info()).u32()
        upload = parent.write_file(daemon.user, str(tmp_path / "half"))
        await upload.write(b"half")
        await upload.info()
    async with daemon.session() as child:
        assert [process.pid for process in await child.processes()] == [pid]
        assert not (tmp_path / "half").exists()
        listener = child.attach(Selector(pid))
        with child.stdin(Selector(pid)) as stdin:
            await stdin.write(b"hello\n")
            await stdin.finish()
        assert (await daemon.finish(listener))[0] == b"hello\n"


@given(st.binary(max_size=300), st.booleans())
def test_noise_on_the_wire_does_no_harm(daemon, noise, looks_like_a_frame):
    async def scenario():
        with await daemon.dial() as connection:
            connection.sendall((frames.MAGIC if looks_like_a_frame else b"") + noise)
        async with daemon.session() as guest:
            assert await guest.processes() == []

    asyncio.run(scenario())


def test_every_truncated_request_is_refused(daemon, tmp_path):
    target = text(daemon.user) + text(str(tmp_path / "file"))
    selector = Selector(tag="none").encode()
    requests = {
        **dict.fromkeys((Op.STAT, Op.MKDIR, Op.REMOVE), target),
        **dict.fromkeys((Op.CHANGES, Op.UNWATCH), text("name")),
        **dict.fromkeys((Op.ATTACH, Op.STDIN, Op.CLOSE_STDIN), selector),
        Op.MOVE: target + text("b"),
        **dict.fromkeys((Op.LIST, Op.CHMOD), u32(1) + target),
        Op.READ: bytes(16) + target,
        Op.WRITE: u32(1) + text("key") + text("value") + target,
        Op.WATCH: text("name") + bytes(16) + target,
        Op.RESIZE: bytes(8) + selector,
        Op.DIAL: u32(9) + frames.texts(["127.0.0.1"]),
        Op.SIGNAL: u32(9) + selector,
        Op.SPAWN: daemon.command("true").encode(),
        Op.WAKE: bytes(40) + text("name"),
        Op.NETWORK: text("1") * 3,
    }

    async def scenario():
        async with daemon.session() as guest:
            streams = [guest.open(u32(op) + body[:cut]) for op, body in requests.items() for cut in range(len(body))]
            streams.append(guest.open(u32(Op.SPAWN) + target + text("") * 2 + bytes(24) + u32(0xFFFFFFFF)))
            outcomes = await asyncio.gather(*(stream.result() for stream in streams), return_exceptions=True)
            assert {(type(outcome), str(outcome)) for outcome in outcomes} == {(GuestFault, "request: protocol error")}

    asyncio.run(scenario())
    assert list(tmp_path.iterdir()) == []
