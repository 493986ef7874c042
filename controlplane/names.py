"""How a user refers to a template or a snapshot: `[team/]name-or-id[:tag]`."""

import re
from dataclasses import dataclass
from typing import Self

from ramet.errors import InvalidRequest

DEFAULT_TAG = "default"
_FORM = re.compile(r"(?:([a-z0-9_-]{1,128})/)?([a-z0-9_-]{1,128})(?::([a-z0-9._-]{1,128}))?")


@dataclass(frozen=True)
class Reference:
    team: str | None
    name: str
    tag: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = _FORM.fullmatch(text.lower())
        return cls(found[1], found[2], found[3]) if found else None

    @classmethod
    def for_naming(cls, text: str, team_id: str) -> Self:
        reference = cls.parse(text)
        if reference is None:
            raise InvalidRequest(
                f"{text[:200]!r} is not a valid name. Use up to 128 letters, digits, - and _, and optionally :tag."
            )
        if reference.team not in (None, team_id):
            raise InvalidRequest(f"The name {text!r} is in another team's namespace. Yours is {team_id}/.")
        return reference
