"""The host's side of the guest protocol's framing, and its distrust of what a guest sends."""

import asyncio
import socket
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostagent.guest import frames
from hostagent.guest.client import Guest
from hostagent.guest.frames import Decoder, Fields, Frame, Kind, ProtocolError, encode, text, u32, u64
from ramet.errors import InvalidRequest

sessions = st.integers(0, 2**64 - 1)
any_frame = st.builds(
    Frame,
    kind=st.sampled_from(Kind),
    stream=st.integers(0, 2**32 - 1),
    payload=st.binary(max_size=200) | st.just(bytes(frames.MAX_PAYLOAD)),
    channel=st.integers(0, 255),
    sequence=sessions,
    ack=sessions,
)


def feed_in_pieces(decoder, data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [frame for start, end in pairwise(edges) for frame in decoder.feed(data[start:end])]


@given(st.lists(any_frame, max_size=6), sessions, st.lists(st.integers(0)))
def test_frames_survive_any_split(sent, session, cuts):
    data = b"".join(encode(frame, session) for frame in sent)
    assert feed_in_pieces(Decoder(session), data, cuts) == sent


@given(st.lists(any_frame, max_size=4), st.integers(0), st.lists(any_frame, max_size=3), st.lists(st.integers(0)))
def test_the_welcome_is_found_behind_a_stream_torn_anywhere(stale, tear, fresh, cuts):
    epoch, session = 0x9E3779B97F4A7C15, 7
    old = b"".join(encode(frame, session) for frame in stale)
    sent = [Frame(Kind.WELCOME, payload=u64(epoch) + bytes(16)), *fresh]
    decoder = Decoder(session)
    decoder.skip_to_welcome(epoch)
    data = old[: tear % (len(old) + 1)] + b"".join(encode(frame, session) for frame in sent)
    assert feed_in_pieces(decoder, data, cuts) == sent


@given(st.binary(min_size=frames.FRAMING, max_size=300))
def test_noise_is_refused(noise):
    with pytest.raises(ProtocolError):
        list(Decoder(1).feed(b"?" + noise))


def test_a_length_past_the_limit_is_refused_before_its_bytes_are_awaited():
    header = encode(Frame(Kind.DATA, payload=bytes(frames.MAX_PAYLOAD + 1)), 1)[:32]
    with pytest.raises(ProtocolError):
        list(Decoder(1).feed(header))


@given(st.text().filter(lambda value: "\0" not in value), st.integers(0, 2**32 - 1), sessions)
def test_fields_round_trip_and_never_read_past_their_message(value, small, large):
    message = text(value) + u32(small) + u64(large)
    fields = Fields(message)
    assert (fields.text(), fields.u32(), fields.u64(), bool(fields)) == (value, small, large, False)
    short = Fields(message[:-1])
    with pytest.raises(ProtocolError):
        short.text(), short.u32(), short.u64()


def test_a_nul_cannot_cut_a_path_short():
    with pytest.raises(InvalidRequest, match="NUL"):
        text("/etc/passwd\0.txt")


@pytest.mark.parametrize(
    ("complaint", "misdeed"),
    [
        ("more than its credit", [Frame(Kind.DATA, 1, bytes(frames.MAX_PAYLOAD), 0, n) for n in range(1, 6)]),
        ("more than its credit", [Frame(Kind.DATA, 1, b"", 0, n) for n in range(1, 10_000)]),
        ("frame is missing", [Frame(Kind.DATA, 1, b"x", 0, 2)]),
        ("never sent", [Frame(Kind.ACK, ack=99)]),
        ("cut short", [Frame(Kind.DONE, 1, u32(0) + u32(1 << 30), 0, 1)]),
    ],
)
async def test_a_guest_that_breaks_the_rules_loses_its_link(complaint, misdeed):
    loop = asyncio.get_running_loop()
    broken = loop.create_future()
    guest = Guest(broken.set_result)
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)

    async def dial():
        return ours

    with theirs:
        connecting = asyncio.create_task(guest.link.connect(dial, maybe_torn=False))
        (hello,) = Decoder(0).feed(await loop.sock_recv(theirs, 4096))
        fields = Fields(hello.payload)
        epoch, session = fields.u64(), fields.u64()
        await loop.sock_sendall(theirs, encode(Frame(Kind.WELCOME, payload=u64(epoch) + u32(1) + bytes(12)), session))
        await connecting
        guest.read_file("root", "/a")
        sending = asyncio.create_task(loop.sock_sendall(theirs, b"".join(encode(f, session) for f in misdeed)))
        assert complaint in str(await broken)
        await asyncio.gather(sending, return_exceptions=True)
