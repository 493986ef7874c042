"""One kernel's process, and all that it says, as one series of events."""

import codecs
import fcntl
import json
import os
import queue
import select
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

Event = dict[str, Any]
BACKLOG_EVENTS = 64
READ_BYTES = 1 << 16
IDLE_POLL_S = 0.1
# A busy kernel must not outlive the server. Linux ties that signal to the thread that started it, so this one lasts.
_PARENT = ThreadPoolExecutor(1)


class Process:
    def __init__(self, command: list[str], cwd: str, envs: dict[str, str]) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._child = _PARENT.submit(
                subprocess.Popen[bytes],
                ["setpriv", "--pdeathsig=KILL", *command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=cwd,
                env=envs,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            ).result()
        assert self._child.stdout and self._child.stderr
        decoder = codecs.getincrementaldecoder("utf-8")
        self._outputs = {
            self._child.stdout.fileno(): ("stdout", decoder("replace")),
            self._child.stderr.fileno(): ("stderr", decoder("replace")),
        }
        for descriptor in self._outputs:
            os.set_blocking(descriptor, False)
        self._events = queue.Queue[Event](BACKLOG_EVENTS)
        self._listening = True
        self._ended = False
        self.ending = ""
        """How it ended, once it has."""
        threading.Thread(target=self._pump, args=(os.pidfd_open(self._child.pid),), daemon=True).start()

    def _put(self, event: Event) -> None:
        """A slow client holds the kernel up. What a thread prints between two executions goes nowhere."""
        if not self._listening:
            return
        # Before the event is seen, as the next request may follow it at once.
        self._listening = event["type"] not in ("ready", "done")
        while not self._ended:
            with suppress(queue.Full):
                self._events.put(event, timeout=IDLE_POLL_S)
                break

    def _read_outputs(self) -> None:
        """All that the pipes hold now, which one read gives."""
        for descriptor, (name, decoder) in list(self._outputs.items()):
            with suppress(BlockingIOError):
                data = os.read(descriptor, fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ))
                if text := decoder.decode(data, not data):
                    self._put({"type": name, "text": text, "timestamp": time.time_ns()})
                if not data:
                    del self._outputs[descriptor]

    def _pump(self, exit_notice: int) -> None:
        channel, unfinished = [self._channel.fileno()], bytearray()
        while True:
            poller = select.poll()
            for descriptor in (exit_notice, *channel, *self._outputs):
                poller.register(descriptor, select.POLLIN)
            readable = {descriptor for descriptor, _ in poller.poll()}
            data = b""
            if readable.intersection(channel):
                with suppress(ConnectionError):
                    data = self._channel.recv(READ_BYTES)
                channel = channel if data else []
            # After the socket, so that whatever was printed before a `done` comes before it.
            self._read_outputs()
            unfinished += data
            if b"\n" in data:
                *lines, unfinished = unfinished.split(b"\n")
                for line in lines:
                    with suppress(ValueError):
                        if isinstance(event := json.loads(line), dict) and "type" in event:
                            self._put(event)
            if exit_notice in readable and not data:
                break
        os.close(exit_notice)
        self._reap()

    def _reap(self) -> None:
        self.signal(signal.SIGKILL)  # What it started goes with it.
        with self._child, self._channel:
            status = self._child.wait()
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        cause = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}{hint}"
        self.ending = "was restarted or removed" if self._ended else cause

    def send(self, request: bytes) -> None:
        self._listening = True
        with suppress(OSError):  # It has died, which `next_event` tells.
            self._channel.sendall(request)

    def next_event(self) -> Event | None:
        """None if there has been none for a moment. Raises EOFError once the process has ended and said all."""
        over = bool(self.ending)
        try:
            return self._events.get(timeout=0 if over else IDLE_POLL_S)
        except queue.Empty:
            if over:
                raise EOFError(self.ending) from None
            return None

    def signal(self, number: int) -> None:
        if self._child.returncode is None:
            with suppress(OSError):
                os.killpg(self._child.pid, number)

    def end(self) -> None:
        self._ended = True
        self.signal(signal.SIGKILL)
