"""How a user refers to a template or a snapshot: `[team/]name-or-id[:tag]`, or the image that it was made of."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

from ramet.errors import InvalidRequest
from ramet.image_names import ImageName

DEFAULT_TAG = "default"
_TAG = r"[a-z0-9._-]{1,128}"
_FORM = re.compile(rf"(?:([a-z0-9_-]{{1,128}})/)?([a-z0-9_-]{{1,128}})(?::({_TAG}))?")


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

    @classmethod
    def for_image(cls, image: ImageName) -> Self:
        """The name of an image's template, unless the user chose one."""
        identity = image.by_tag or str(image)
        words = re.sub(r"[^a-z0-9]+", "-", identity.rpartition("/")[2].lower())[:64].strip("-")
        return cls(None, f"image-{words}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}", None)


def as_image(text: str) -> ImageName | None:
    """A bare word is only ever a template's name."""
    return ImageName.parse(text) if "/" in text or ":" in text else None


def tags_of(texts: list[str], name: str) -> list[str]:
    """Each once. A tag may come with the name of its template before it."""
    tags = [text.lower().removeprefix(f"{name}:") for text in texts]
    for text, tag in zip(texts, tags, strict=True):
        if not re.fullmatch(_TAG, tag):
            raise InvalidRequest(f"{text[:200]!r} is not a valid tag. Use up to 128 letters, digits, dots, - and _.")
    return list(dict.fromkeys(tags))
