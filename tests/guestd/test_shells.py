"""A profile in the home directory stands in for an image's /etc/profile."""

import shutil

import pytest

from hostagent.guest import shells
from hostagent.guest.messages import Command, Selector, TerminalSize
from tests.guestd.test_terminals import press, shown

PROFILE = """
PATH=/usr/local/bin:/usr/bin:/bin:/usr/games
PATH=/conda/bin:$PATH:/snap/bin:/venv/bin
export REPLACED=profile LIST=/front:$LIST
unset REMOVED
"""
AWKWARD = """it's "a" $(b) `c` * \\ ü"""
ENVS = {"PATH": "/venv/bin:/usr/bin:/bin", "REPLACED": AWKWARD, "LIST": "/given", "REMOVED": "given", "not.a.name": "x"}
SHOW = 'echo "<$PATH|$REPLACED|$LIST|$(printenv REMOVED)|$RAMET_ENV>"'
EXPECTED = f"</conda/bin:/venv/bin:/usr/bin:/bin:/snap/bin|{AWKWARD}|/front:/given|given|>".encode()


@pytest.fixture(params=["bash", "dash", "busybox"])
def login(request, daemon, tmp_path):
    program = shutil.which(request.param) or pytest.skip(f"it needs {request.param}")
    shell = tmp_path / ("bash" if request.param == "bash" else "sh")
    shell.symlink_to(program)
    (tmp_path / ".profile").write_text(PROFILE)

    def command(*arguments, envs=ENVS, **options):
        return Command([str(shell), *arguments], daemon.user, envs | {"HOME": str(tmp_path)}, "/", **options)

    return command


async def test_a_command_sees_its_variables_and_what_the_profile_added(daemon, guest, login):
    command = login("-l", "-c", f"{SHOW}; echo ${{#BIG}} # no newline", envs=ENVS | {"BIG": "x" * 100_000})
    out, _, end = await daemon.finish(await shells.spawn(guest, command))
    assert (out.splitlines()[-2:], end.code) == ([EXPECTED, b"100000"], 0)


async def test_a_terminal_sees_them_too_and_may_change_them(guest, login):
    stream = await shells.spawn(guest, login("-i", "-l", terminal=TerminalSize(500, 24)))
    keys = f"{SHOW}\nREPLACED=mine\necho $REPLACED$REPLACED; exit\n"
    await press(guest, Selector((await stream.info()).u32()), keys.encode())
    screen = await shown(stream)
    assert (EXPECTED in screen, b"minemine" in screen) == (True, True), screen
