"""Who is calling: a team by one of its API keys, or the operator by the admin key."""

import hmac
from time import monotonic

import structlog

from controlplane.db import keys
from controlplane.db.database import Database, now
from ramet.config import Settings
from ramet.errors import SetupError, Unauthenticated
from ramet.keys import admin_file, admin_keys
from ramet.telemetry.context import note_key

log = structlog.get_logger()

DEFAULT_TEAM = "default"


async def install_first_key(database: Database, settings: Settings, key: str) -> None:
    """On one host the file's key takes the place of its last one. Replicas may have different files, so only add."""
    if settings.admin_key_file:
        admin_keys(settings)  # A bad file is named now, and not when the operator needs it.
    name = str(settings.api_key_file or settings.home / "api-key")
    await database.run(keys.adopt, DEFAULT_TEAM, key, name, replacing=settings.join_token_file is None)


def check_admin(settings: Settings, given: str | None) -> None:
    """It needs no database, and reads the file each time, so that a change to it counts at once."""
    if not given:
        raise Unauthenticated("This route needs the operator's admin key, in the header X-Admin-Token.")
    try:
        known = admin_keys(settings) if settings.admin_key_file or admin_file(settings).exists() else []
    except SetupError as error:
        log.error("the admin key is unusable", cause=str(error))
        raise SetupError("The control plane cannot use its admin key. Its log says why.") from None
    if not any(hmac.compare_digest(given.encode(), key.encode()) for key in known):
        raise Unauthenticated("The admin key is not valid here. Check RAMET_ADMIN_KEY_FILE.")


class Keys:
    """What the database said of a key is trusted for `cache_s` from when it was asked."""

    def __init__(self, database: Database, cache_s: float) -> None:
        self._database, self._cache_s = database, cache_s
        self._seen: dict[str, tuple[float, str, int | None, str | None]] = {}

    async def team_of(self, key: str | None) -> str:
        if not key:
            raise Unauthenticated("An API key is required. `ramet env` prints it as E2B_API_KEY.")
        # `seen` is held on to, so that an answer from before `forget` does not outlast it.
        hashed, asked_at, seen = keys.hash_of(key), monotonic(), self._seen
        if hashed not in seen or seen[hashed][0] + self._cache_s <= asked_at:
            if (found := await self._database.read(keys.find, hashed)) is None:
                raise Unauthenticated("The API key is not valid here. `ramet env` prints the right one.")
            seen[hashed] = (asked_at, *found)
        _, team_id, expires_at, key_id = seen[hashed]
        if expires_at is not None and expires_at <= now():
            raise Unauthenticated("The API key was revoked or rotated. Ask the operator for a new one.")
        note_key(key_id)
        return team_id

    def forget(self) -> None:
        self._seen = {}
