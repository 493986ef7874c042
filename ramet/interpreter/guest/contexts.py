"""Contexts: each is a kernel that keeps its variables, and runs one piece of code at a time."""

import json
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Generator
from pathlib import Path

from .kernels import Envs, Kind, Refusal, kind_of, language_named
from .process import IDLE_POLL_S, Event, Process

DEFAULT_CWD = "/home/user"
# The host agent writes a sandbox's variables here, as this server has run since its template was booted.
ENVS_FILE = Path("/run/ramet/envs.json")
INTERRUPT_INTERVAL_S = 2


def _sandbox_envs() -> Envs:
    try:
        return dict(json.loads(ENVS_FILE.read_bytes()))
    except (OSError, ValueError):
        return {}


def _changed(before: Envs, now: Envs) -> Envs:
    return {name: value for name, value in now.items() if before.get(name) != value}


def _error(name: str, value: str) -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": ""}


class Context:
    def __init__(self, kind: Kind, cwd: str) -> None:
        self.id, self.kind, self.cwd = str(uuid.uuid4()), kind, cwd
        self._turn = threading.Lock()
        self._process: Process | None = None
        self._envs: Envs = {}
        self._is_removed = False

    @property
    def view(self) -> dict[str, str]:
        return {"id": self.id, "language": self.kind.language, "cwd": self.cwd}

    def _start(self, **extra_envs: str) -> Process:
        """With the turn held."""
        self._envs, said = _sandbox_envs(), ""
        envs = dict(os.environ) | self._envs | extra_envs
        try:
            process = self._process = Process(self.kind.command, self.cwd, envs)
            while not self._is_removed and (event := process.next_event() or {}).get("type") != "ready":
                said = (said + event.get("text", ""))[-2000:]
        except (OSError, EOFError) as error:
            self._process = None
            message = f"The {self.kind.language} kernel did not start: {error}. {said}".strip()
            raise Refusal(500, message, "unknown", "kernel_not_started") from None
        if self._is_removed:
            process.end()
            raise Refusal(404, f"Context {self.id} was removed.")
        return process

    def warm_up(self) -> None:
        with self._turn:
            self._start(RAMET_WARM_UP="1")

    def restart(self) -> None:
        while True:
            self._end()
            if self._turn.acquire(timeout=IDLE_POLL_S):
                break
        try:
            self._end()  # Another request may have come first, and started one.
            self._start()
        finally:
            self._turn.release()

    def _end(self) -> None:
        if process := self._process:
            process.end()

    def remove(self) -> None:
        self._is_removed = True
        self._end()

    def execute(self, code: str, envs: Envs, has_left: Callable[[], bool]) -> Generator[Event, None, None]:
        """The code is interrupted if the client leaves, or if this is closed."""
        while not self._turn.acquire(timeout=IDLE_POLL_S):
            if has_left():
                return
        try:
            # A kernel that died between two executions is reported too: else its variables would vanish unexplained.
            process, now = self._process or self._start(), _sandbox_envs()
            process.send(self.kind.request(code, _changed(self._envs, now), envs))
            self._envs = now
            yield from self._follow(process, has_left)
        except EOFError as ending:
            self._process = None
            yield _error("KernelDied", f"The {self.kind.language} kernel {ending}. The context's variables are gone.")
        except Refusal as refusal:
            yield _error("KernelDied", str(refusal))
        finally:
            self._turn.release()

    def _follow(self, process: Process, has_left: Callable[[], bool]) -> Generator[Event, None, None]:
        began = False
        try:
            while (event := process.next_event()) is None or event["type"] != "done":
                began = began or event is not None
                if event:
                    yield event
                elif has_left():
                    break
            else:
                return
        except GeneratorExit:
            self._interrupt(process, began)
            raise
        self._interrupt(process, began)

    def _interrupt(self, process: Process, began: bool) -> None:
        """Returns once the kernel is free. Code that catches the interrupt gets more of them."""
        next_at = time.monotonic() + (0 if began else INTERRUPT_INTERVAL_S)
        try:
            while (process.next_event() or {}).get("type") != "done":
                if time.monotonic() >= next_at:
                    process.signal(signal.SIGINT)
                    next_at = time.monotonic() + INTERRUPT_INTERVAL_S
        except EOFError:
            pass  # The next execution is told.


class Contexts:
    def __init__(self) -> None:
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        self._lock = threading.Lock()

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def find(self, name: str) -> Context:
        if context := self._by_id.get(name):
            return context
        raise Refusal(404, f"There is no context {name}.")

    def default(self, name: str) -> Context:
        """The one for code that names a language, or nothing. Its kernel starts with the first."""
        language = language_named(name)
        if context := self._defaults.get(language):
            return context
        fresh = Context(kind_of(language), DEFAULT_CWD)
        with self._lock:
            context = self._defaults.setdefault(language, fresh)
            self._by_id[context.id] = context
        return context

    def create(self, language: str, cwd: str) -> Context:
        path = Path(DEFAULT_CWD, cwd)
        if not path.is_dir():
            raise Refusal(400, f"There is no directory {path}.")
        context = Context(kind_of(language_named(language)), str(path))
        context.restart()
        self._by_id[context.id] = context
        return context

    def remove(self, name: str) -> None:
        with self._lock:
            context = self.find(name)
            del self._by_id[name]
            if self._defaults.get(context.kind.language) is context:
                del self._defaults[context.kind.language]
        context.remove()
