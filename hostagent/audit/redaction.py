"""Takes secrets out of text before it is recorded: the values of variables, and whatever has a secret's shape."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

SHORTEST_VALUE = 4
"""Shorter ones, such as 1, are in all text. They are hidden only after their names."""
PIECE_BYTES = 512
"""Longer values are looked for in pieces, so that this much past a cut is enough to know one that lies across it."""
MARGIN_BYTES = 2 * PIECE_BYTES
REMEMBERED_PIECES = 512
HIDDEN = b"***"

_PUBLIC = frozenset({"E2B_SANDBOX", "E2B_SANDBOX_ID", "E2B_TEMPLATE_ID"})
# Arguments come joined by NUL, since a secret may be the word after its flag.
_VALUE = rb"""("[^"\0]*"?|'[^'\0]*'?|[^\s\0"';&|]+)"""
_ASSIGNED = re.compile(rb"(?<![\w])([A-Z_][A-Z0-9_]*)=" + _VALUE)
_SHAPES = (
    re.compile(rb"(?i:token|secret|passw(?:or)?d|api[_-]?key)[\"']?\s?[=:]\s?" + _VALUE),
    re.compile(rb"--[a-z-]{0,20}(?:token|secret|password|api-key)[ \0]" + _VALUE),
    re.compile(rb"(?:Bearer|Authorization: Basic) ([\w.~+/=-]{8,})"),
    re.compile(rb"://[^\s/:@]{0,256}:([^\s/@]{1,512})@"),
    re.compile(rb"\b((?:e2b_|hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA|ASIA)[\w-]{16,})"),
    re.compile(rb"(?s)(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z))"),
)

Span = tuple[int, int, bytes]


def _pieces(value: bytes) -> Iterator[bytes]:
    for start in range(0, len(value), PIECE_BYTES):
        yield value[max(0, min(start, len(value) - PIECE_BYTES)) :][:PIECE_BYTES]


def _named(pairs: Iterable[tuple[str, bytes]]) -> dict[bytes, bytes]:
    return {
        piece: b"${%s}" % name[:64].encode(errors="replace")
        for name, value in pairs
        if len(value) >= SHORTEST_VALUE and name not in _PUBLIC
        for piece in _pieces(value)
    }


def _of(envs: Mapping[str, str]) -> dict[bytes, bytes]:
    return _named((name, value.encode(errors="replace")) for name, value in envs.items())


class Redactor:
    def __init__(self, known: Mapping[bytes, bytes]) -> None:
        self._known = known

    def _spans(self, data: bytes) -> Iterator[Span]:
        for value, name in self._known.items():
            at = data.find(value)
            while at >= 0:
                yield at, at + len(value), name
                at = data.find(value, at + len(value))
        for found in _ASSIGNED.finditer(data):
            yield *found.span(2), HIDDEN
        for shape in _SHAPES:
            for found in shape.finditer(data):
                yield *found.span(1), HIDDEN

    def part(self, data: bytes, start: int, end: int) -> str:
        """What lies around the part is read too."""
        shown, at = list[bytes](), start
        for first, last, name in sorted(self._spans(data), key=lambda span: (span[0], -span[1])):
            if first < end and last > at:
                shown += [data[at:first], name] if first >= at or not shown else []
                at = last
        return b"".join([*shown, data[at:end]]).decode(errors="replace")

    def text(self, text: str, most_bytes: int) -> str:
        data = text[: most_bytes + MARGIN_BYTES].encode(errors="replace")
        return self.part(data, 0, most_bytes) + ("[...]" if len(data) > most_bytes else "")


class Secrets:
    """One sandbox's. What a command was given may be written down, and printed by a later one."""

    def __init__(self) -> None:
        self._earlier: dict[bytes, bytes] = {}

    def redactor(self, own: Mapping[str, str], given: Mapping[str, str], argv: Iterable[str] = ()) -> Redactor:
        """`own` are the sandbox's variables, and `given` a command's."""
        assigned = (found for word in argv for found in _ASSIGNED.finditer(word.encode(errors="replace")))
        new = _named((found[1].decode(), found[2].strip(b"\"'")) for found in islice(assigned, REMEMBERED_PIECES))
        new |= _of(given)
        known = self._earlier | new
        if new:
            self._earlier = dict([*known.items()][-REMEMBERED_PIECES:])
        return Redactor(known | _of(own))
