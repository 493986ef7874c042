"""What is noted of one run of a sandbox, by whichever process serves it."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from hostagent.audit.commands import MAX_NAME_BYTES, CommandRecord, Detail, outcome
from hostagent.audit.redaction import Secrets
from hostagent.guest.messages import Command, Exit
from ramet.errors import explain

MAX_DETACHED = 256
MAX_UNKNOWN_ENDS = 1000
"""They are the guest's word alone, and it could send any number."""

Entry = tuple[int, str, float | None, Detail]
"""When, the kind, how many milliseconds it took, and the detail."""


class Trail:
    def __init__(self, write: Callable[[Entry], None] = lambda _: None) -> None:
        self.write, self._secrets = write, Secrets()
        self._commands: dict[int, CommandRecord] = {}
        self._starting: set[CommandRecord] = set()
        self._early_ends: dict[int, Exit] = {}
        """A quick command can end before its pid has been read."""
        self._unknown_ends = 0

    def note(self, kind: str, detail: Detail, duration_ms: float | None = None) -> None:
        self.write((time.time_ns() // 1000, kind, duration_ms and round(duration_ms, 1), detail))

    @contextmanager
    def action(self, kind: str, envs: Mapping[str, str], **detail: object) -> Iterator[Detail]:
        """Noted at its end, whatever that is. The caller may add to the detail."""
        began = time.perf_counter()
        try:
            yield detail
        except BaseException as error:
            detail["error"] = str(explain(error)) if isinstance(error, Exception) else "The client hung up."
            raise
        finally:
            hide = self._secrets.redactor(envs, {}).text
            shown = {
                name: hide(each, MAX_NAME_BYTES) if isinstance(each, str) else each for name, each in detail.items()
            }
            self.note(kind, shown, (time.perf_counter() - began) * 1000)

    @contextmanager
    def command(
        self, command: Command, envs: Mapping[str, str], given: Mapping[str, str], kept_bytes: int
    ) -> Iterator[CommandRecord]:
        """For as long as its client listens. `envs` are the sandbox's variables, and `given` the command's own."""
        redactor, is_terminal = self._secrets.redactor(envs, given, command.arguments), command.terminal is not None
        record = CommandRecord(
            self.note, redactor, command.arguments, command.user, command.cwd, is_terminal, kept_bytes
        )
        error = None
        self._starting.add(record)
        try:
            yield record
        except Exception as raised:
            error = str(explain(raised))
            raise
        finally:
            self._has_started(record)
            if record.pid is not None and record.end is None and error is None:
                record.left()
                self._make_room()
            else:
                self._finish(record, error or "The client hung up.")

    def started(self, record: CommandRecord, pid: int) -> None:
        record.started(pid)
        self._commands[pid], record.end = record, self._early_ends.pop(pid, None)
        self._has_started(record)

    def _has_started(self, record: CommandRecord) -> None:
        self._starting.discard(record)
        while self._early_ends and not self._starting:
            pid, end = self._early_ends.popitem()
            self.ended(pid, end)

    def _finish(self, record: CommandRecord, error: str | None = None) -> None:
        if record.pid is not None and self._commands.get(record.pid) is record:
            del self._commands[record.pid]
        record.finish(error)

    def _make_room(self) -> None:
        for pid in [pid for pid, record in self._commands.items() if not record.is_listened_to][:-MAX_DETACHED]:
            del self._commands[pid]

    def heard_again(self, pid: int, channel: int, data: bytes) -> None:
        """By a client that has connected to a command which nobody was listening to."""
        if (record := self._commands.get(pid)) and not record.is_listened_to:
            record.heard(channel, data)

    def ended(self, pid: int, end: Exit) -> None:
        """The guest tells of this before the last of the output has been heard."""
        if record := self._commands.get(pid):
            record.end = end
            if not record.is_listened_to:
                self._finish(record)
        elif self._starting and len(self._early_ends) < MAX_UNKNOWN_ENDS:
            self._early_ends[pid] = end
        elif self._unknown_ends < MAX_UNKNOWN_ENDS:
            self._unknown_ends += 1
            self.note("command_ended", {"pid": pid} | outcome(end))
