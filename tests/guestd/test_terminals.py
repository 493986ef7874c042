import errno
import signal

import pytest

from hostagent.guest.messages import Channel, Exit, Selector, TerminalSize
from hostagent.guest.streams import GuestError

SIZE = TerminalSize(80, 24)


async def shown(stream, until=None):
    screen = b""
    while not (until and until in screen) and (data := await stream.read()):
        assert data[0] == Channel.TERMINAL
        screen += data[1]
    return screen


async def press(guest, selector, keys):
    with guest.stdin(selector) as keyboard:
        await keyboard.write(keys)
        await keyboard.finish()


async def test_a_terminal_has_a_size_and_turns_keys_into_signals(daemon, guest):
    script = "stty size </dev/tty; read; stty size >&2; ls /proc/self/fd | xargs; echo ready; exec sleep 60"
    stream = guest.spawn(daemon.command(script, terminal=SIZE))
    selector = Selector((await stream.info()).u32())
    assert await shown(stream, b"\n") == b"24 80\r\n"
    await guest.resize(selector, TerminalSize(132, 50))
    await press(guest, selector, b"typed\r")
    assert await shown(stream, b"ready\r\n") == b"typed\r\n50 132\r\n0 1 2 3\r\nready\r\n"
    with pytest.raises(GuestError, match="terminal"):
        await guest.close_stdin(selector)
    await press(guest, selector, b"\x03")
    await shown(stream)
    assert Exit.decode(await stream.result()).signal == signal.SIGINT


@pytest.mark.parametrize("left_behind", ["", "trap '' HUP; read -t 2 _ </dev/tty &"])
async def test_all_that_was_printed_arrives_before_the_end(daemon, guest, left_behind):
    for count in (1, 3000, 100_000):
        stream = guest.spawn(daemon.command(f"{left_behind} seq {count}; exit 4", terminal=SIZE))
        assert (await shown(stream)).split() == [b"%d" % n for n in range(1, count + 1)]
        assert Exit.decode(await stream.result()).code == 4


async def test_input_that_nobody_will_read_fails(daemon, guest):
    stream = guest.spawn(daemon.command("stty raw -echo; echo ready; head -c 1 >/dev/null", terminal=SIZE))
    await shown(stream, b"ready")
    with pytest.raises(GuestError):
        await press(guest, Selector((await stream.info()).u32()), bytes(1_000_000))


async def test_only_a_terminal_can_be_resized(daemon, guest):
    stream = guest.spawn(daemon.command("read", stdin=True))
    selector = Selector((await stream.info()).u32())
    with pytest.raises(GuestError) as failure:
        await guest.resize(selector, SIZE)
    assert failure.value.number == errno.ENOTTY
