"""API keys. Only their hashes are stored; a key is random, so a fast hash is enough."""

import hashlib
import time

from sqlalchemy import Connection, delete, insert, select

from controlplane.db.database import Database
from controlplane.db.schema import api_keys
from ramet.errors import Unauthenticated

DEFAULT_TEAM = "default"
TRUSTED_FOR_S = 10


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def set_only_key(db: Connection, team_id: str, key: str) -> None:
    if list(db.scalars(select(api_keys.c.hash).where(api_keys.c.team_id == team_id))) != [_hash(key)]:
        db.execute(delete(api_keys).where(api_keys.c.team_id == team_id))
        db.execute(insert(api_keys).values(hash=_hash(key), team_id=team_id))


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._seen: dict[str, tuple[str, float]] = {}

    async def team_of(self, key: str | None) -> str:
        if not key:
            raise Unauthenticated("An API key is required. `ramet env` prints it as E2B_API_KEY.")
        hashed = _hash(key)
        if hashed not in self._seen or self._seen[hashed][1] < time.monotonic():
            query = select(api_keys.c.team_id).where(api_keys.c.hash == hashed)
            team_id = await self._database.run(lambda db: db.scalar(query))
            if team_id is None:
                raise Unauthenticated("The API key is not valid here. `ramet env` prints the right one.")
            self._seen[hashed] = (team_id, time.monotonic() + TRUSTED_FOR_S)
        return self._seen[hashed][0]
