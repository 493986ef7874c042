"""The part of the REST API that is Ramet's own, which `ramet templates` calls.

GET    /ramet/uploads/{key}    -> {present, url}, as for the files of a build
POST   /ramet/imports          Import -> [Imported], one for each entry. Repeatable.
POST   /ramet/imports/status   Poll -> [Imported], for the builds that are known
DELETE /ramet/imports          -> Cancelled. Ends all of the team's imports that are not done.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StringConstraints

from ramet.wire import Message

UPLOADS_PATH = "/ramet/uploads"
IMPORTS_PATH = "/ramet/imports"
MAX_BATCH = 500

Status = Literal["waiting", "building", "ready", "error"]
_Text = Annotated[str, StringConstraints(max_length=65536, pattern=r"^[^\x00]*$")]


class _Request(Message):
    model_config = ConfigDict(extra="forbid")


class Entry(_Request):
    image: _Text
    """A reference, or `archive:` and the key of an upload."""
    name: _Text | None = None


class RegistryLogin(_Request):
    username: _Text
    password: _Text = Field(repr=False)


class Import(_Request):
    entries: list[Entry] = Field(max_length=MAX_BATCH)
    logins: dict[_Text, RegistryLogin] = Field(default_factory=dict)
    """By registry."""
    cpu_count: int | None = Field(default=None, ge=1)
    memory_mb: int | None = Field(default=None, ge=128, le=1 << 20, multiple_of=2)
    refresh: bool = False
    """Look again at what each tag points to, where it has been imported before."""
    live: bool = False
    """Somebody waits for these, so they neither queue nor give way."""
    look_only: bool = False
    """Refuse any that is neither done nor under way. This spares the upload of an archive that is."""


class Poll(_Request):
    build_ids: list[_Text] = Field(max_length=MAX_BATCH)


class Imported(Message):
    status: Status
    build_id: str | None = None
    """None for an entry that was refused."""
    template_id: str | None = None
    name: str | None = None
    pinned: str | None = None
    error: str | None = None
    """With its blame and code at the end."""
    held_up: str | None = None
    """Why its registry is being left alone, and for how long."""


class Cancelled(Message):
    count: int
