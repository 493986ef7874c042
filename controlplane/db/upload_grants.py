"""The tokens in upload URLs. Each lets its holder write one file of one team for a while. Only hashes are stored."""

import hashlib

from sqlalchemy import Connection, delete, insert, select

from controlplane.db.database import now
from controlplane.db.schema import upload_grants
from ramet.errors import Unauthenticated


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def add(db: Connection, token: str, team_id: str, key: str, expires_at: int) -> None:
    db.execute(
        insert(upload_grants), {"token_hash": _hash(token), "team_id": team_id, "key": key, "expires_at": expires_at}
    )


def team_of(db: Connection, token: str, key: str) -> str:
    grant = db.execute(select(upload_grants).where(upload_grants.c.token_hash == _hash(token))).first()
    if grant is None or grant.key != key or grant.expires_at < now():
        raise Unauthenticated("This upload URL is not valid, or is older than RAMET_UPLOAD_URL_S. Ask for a new one.")
    return str(grant.team_id)


def forget_expired(db: Connection) -> None:
    db.execute(delete(upload_grants).where(upload_grants.c.expires_at < now()))
