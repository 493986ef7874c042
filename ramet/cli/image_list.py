"""The list that `ramet templates import` reads: on each line an image or an archive, and optionally a name."""

import re
from dataclasses import dataclass
from pathlib import Path

from controlplane.names import DEFAULT_TAG, Reference
from ramet.errors import InvalidRequest, RametError
from ramet.image_names import ImageName

MAX_PROBLEMS_SHOWN = 10

_FIELD = re.compile(r""""([^"]*)"|'([^']*)'|([^\s,;]+)""")
_ARCHIVE_SUFFIX = re.compile(r"\.(tar|tar\.gz|tgz|tar\.zst)\Z", re.IGNORECASE)
_HEADERS = {("image",): False, ("images",): False, ("image", "name"): False, ("name", "image"): True}
"""Each with whether the name comes first."""


@dataclass(frozen=True)
class Line:
    text: str
    """The image or the archive as the list has it."""
    source: ImageName | Path
    name: str | None

    @property
    def target(self) -> tuple[str, str]:
        """The name and tag that it gets."""
        reference = Reference.parse(self.name or "")
        if reference is None:
            assert isinstance(self.source, ImageName)
            reference = Reference.for_image(self.source)
        return reference.name, reference.tag or DEFAULT_TAG


def line_of(text: str, name: str | None, directory: Path) -> Line:
    if name is not None and not Reference.parse(name):
        raise InvalidRequest(f"{name!r} is not a valid name. Use letters, digits, - and _, and optionally :tag.")
    if not text.startswith(("/", "./", "../", "~/")) and not _ARCHIVE_SUFFIX.search(text):
        return Line(text, ImageName.of(text), name)
    path = directory / Path(text).expanduser()
    if not path.is_file():
        raise InvalidRequest(f"There is no archive {path}.")
    name = name or re.sub(r"[^a-z0-9_-]+", "-", _ARCHIVE_SUFFIX.sub("", path.name).lower())[:128] or "archive"
    return Line(text, path, name)


def _fields(text: str) -> list[str]:
    fields = []
    for found in _FIELD.finditer(text):
        field = "".join(found.groups("")).strip()
        if field.startswith("#"):
            break
        fields += [field] if field else []
    return fields


def parse(content: bytes, directory: Path) -> list[Line]:
    """Each entry once. An archive's path is taken from `directory`. If any line is wrong, all are refused."""
    try:
        rows = [(number, _fields(text)) for number, text in enumerate(content.decode("utf-8-sig").splitlines(), 1)]
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The list is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from None
    lines: dict[tuple[str, str], tuple[int, Line]] = {}
    problems, name_first = [], False
    for number, fields in rows:
        if (header := tuple(field.lower() for field in fields)) in _HEADERS:
            name_first = _HEADERS[header]
        elif len(fields) > 2:
            problems.append(f"Line {number} has {len(fields)} fields. Write an image, and at most a name after it.")
        elif fields:
            text, *name = reversed(fields) if name_first else fields
            try:
                line = line_of(text, name[0] if name else None, directory)
            except RametError as error:
                problems.append(f"Line {number}: {error}")
                continue
            first, same = lines.setdefault(line.target, (number, line))
            if same.source != line.source:
                problems.append(f"Lines {first} and {number} give two images the one name {line.name or text}.")
    if problems:
        more = len(problems) - MAX_PROBLEMS_SHOWN
        shown = problems[:MAX_PROBLEMS_SHOWN] + [f"There are {more} more such lines."] * (more > 0)
        raise InvalidRequest("\n".join(["Nothing was imported, as the list has mistakes.", *shown]))
    if not lines:
        raise InvalidRequest("The list names no image.")
    return [line for _, line in lines.values()]
