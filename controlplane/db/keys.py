"""Queries on API keys. Only their hashes are stored; a key is random, so a fast hash is enough.

A revoked key keeps its row, so that a control plane that still has it in a file cannot bring it back.
"""

import hashlib

from sqlalchemy import Connection, bindparam, delete, insert, or_, select, update

from controlplane.db.database import SECOND, now
from controlplane.db.schema import api_keys
from ramet.errors import Conflict, NotFound
from ramet.ids import new_api_key, new_id
from ramet.team_wire import IssuedKey, Key

_FROM_A_FILE = "file-"
_SHOWN = select(*api_keys.c["id", "team_id", "name", "created_at", "expires_at"])
_BY_HASH = select(*api_keys.c["team_id", "expires_at", "id"]).where(api_keys.c.hash == bindparam("hash"))


def hash_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def find(db: Connection, hashed: str) -> tuple[str, int | None, str | None] | None:
    """Its team, when it expires, and its id."""
    row = db.execute(_BY_HASH, {"hash": hashed}).first()
    return (row.team_id, row.expires_at, row.id) if row else None


def _add(db: Connection, team_id: str, key: str, key_id: str, name: str) -> Key:
    shown = Key(id=key_id, team_id=team_id, name=name, created_at=now(), expires_at=None)
    db.execute(insert(api_keys), shown.model_dump() | {"hash": hash_of(key)})
    return shown


def adopt(db: Connection, team_id: str, key: str, name: str, *, replacing: bool) -> None:
    """Record a key that is in a file. With `replacing`, those that came from a file before it stop working."""
    of_team = api_keys.c.team_id == team_id
    # Before keys had ids, the only one was the home's.
    described = {"id": new_id(_FROM_A_FILE), "name": name, "created_at": now()}
    db.execute(update(api_keys).where(of_team, api_keys.c.id.is_(None)).values(described))
    if replacing:
        earlier = (of_team, api_keys.c.id.startswith(_FROM_A_FILE), api_keys.c.hash != hash_of(key))
        works = or_(api_keys.c.expires_at.is_(None), api_keys.c.expires_at > now())
        db.execute(delete(api_keys).where(*earlier, works))
    if find(db, hash_of(key)) is None:
        _add(db, team_id, key, new_id(_FROM_A_FILE), name)


def issue(db: Connection, team_id: str, name: str) -> IssuedKey:
    key = new_api_key()
    return IssuedKey(key=key, **_add(db, team_id, key, new_id("key-"), name).model_dump())


def of_team(db: Connection, team_id: str) -> list[Key]:
    query = _SHOWN.where(api_keys.c.team_id == team_id).order_by(api_keys.c.created_at, api_keys.c.id)
    return [Key(**row._asdict()) for row in db.execute(query)]


def _get(db: Connection, team_id: str, key_id: str) -> Key:
    if row := db.execute(_SHOWN.where(api_keys.c.team_id == team_id, api_keys.c.id == key_id)).first():
        return Key(**row._asdict())
    # What was given is not repeated, since it may be the key itself.
    raise NotFound(f"The team has no key with that id. `ramet teams keys list {team_id}` shows the ids.")


def _expire(db: Connection, key: Key, at: int) -> None:
    if key.expires_at is None or at < key.expires_at:
        db.execute(update(api_keys).where(api_keys.c.id == key.id).values(expires_at=at))


def revoke(db: Connection, team_id: str, key_id: str) -> None:
    _expire(db, _get(db, team_id, key_id), now())


def rotate(db: Connection, team_id: str, key_id: str, overlap_s: int) -> IssuedKey:
    old = _get(db, team_id, key_id)
    if old.expires_at is not None and old.expires_at <= now():
        raise Conflict(f"The key {key_id} no longer works. Create a new one.")
    _expire(db, old, now() + overlap_s * SECOND)
    return issue(db, team_id, old.name)
