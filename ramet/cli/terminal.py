"""Joins this process's streams, or its terminal, to a command in a sandbox."""

import os
import queue
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from ramet.blame import Blame
from ramet.errors import InvalidRequest, RametError
from ramet.progress import complain, console
from ramet.remote.inside import Ended, Inside, Output, Started

BASH = "/bin/bash"
"""Ramet takes another shell in an image that lacks it."""
TIMED_OUT = 124
INPUT_BYTES = 256 * 1024


def _in_background(work: Callable[[], None]) -> None:
    def quietly() -> None:
        try:
            work()
        except RametError as error:
            if error.blame != Blame.WORKLOAD:  # Else the command has ended or closed its input, as its output tells.
                complain(RametError(f"No more input reaches the command. {error}"))

    threading.Thread(target=quietly, daemon=True).start()


def _pass_input(inside: Inside, pid: int, channel: str) -> None:
    with suppress(OSError):
        while data := os.read(0, INPUT_BYTES):
            inside.send_input(pid, data, channel)
    if channel == "stdin":
        inside.close_input(pid)


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _stop(number: int, _: object) -> None:
    raise _Stopped(number)


def _follow(inside: Inside, events: Iterator[Started | Output | Ended], on_start: Callable[[int], None]) -> int:
    """Whatever ends this process ends the command too, which would otherwise run on unseen."""
    pid = None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _stop)
    try:
        for event in events:
            if isinstance(event, Started):
                on_start(pid := event.pid)
            elif isinstance(event, Output):
                stream = (sys.stderr if event.channel == "stderr" else sys.stdout).buffer
                stream.write(event.data)
                stream.flush()
            elif event.status is not None:
                return event.status
    except (_Stopped, BrokenPipeError) as stopped:
        if pid is not None:
            with suppress(RametError):
                inside.signal(pid, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would complain at its exit, of what it cannot flush.
        return 128 + (stopped.number if isinstance(stopped, _Stopped) else signal.SIGPIPE)
    console.print("The command was killed at its timeout.")
    return TIMED_OUT


def run_command(
    inside: Inside, line: str, envs: Mapping[str, str], cwd: str | None, timeout_s: int, *, with_input: bool
) -> int:
    with_input = with_input and sys.stdin is not None and not os.isatty(0)

    def on_start(pid: int) -> None:
        if with_input:
            _in_background(partial(_pass_input, inside, pid, "stdin"))

    events = inside.run([BASH, "-l", "-c", line], envs=envs, cwd=cwd, stdin=with_input, timeout_s=timeout_s)
    return _follow(inside, events, on_start)


@contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has been hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0)
    return columns or 80, rows or 24


def run_shell(inside: Inside, envs: Mapping[str, str], cwd: str | None) -> int:
    if not os.isatty(0):
        raise InvalidRequest("`ramet shell` needs a terminal. To run a script, pipe it to `ramet exec SANDBOX bash`.")
    resizes = queue.SimpleQueue[object]()
    signal.signal(signal.SIGWINCH, lambda number, _: resizes.put(number))

    def pass_sizes(pid: int) -> None:
        while resizes.get():
            inside.resize(pid, *_size())

    def on_start(pid: int) -> None:
        _in_background(partial(_pass_input, inside, pid, "pty"))
        _in_background(partial(pass_sizes, pid))

    with _raw():
        events = inside.run([BASH, "-i", "-l"], envs={"TERM": "xterm-256color", **envs}, cwd=cwd, terminal=_size())
        return _follow(inside, events, on_start)
