"""Signed file URLs, as E2B's SDKs make them from a sandbox's access token."""

import base64
import hashlib
import hmac
import time
from collections.abc import Mapping

_OPERATIONS = {"GET": "read", "HEAD": "read", "POST": "write"}


def signed_by(token: str, method: str, query: Mapping[str, str]) -> bool:
    """Whether the query's signature was made with `token` for this request. An empty token signs nothing."""
    if not token or method not in _OPERATIONS:
        return False
    parts = [query.get("path", ""), _OPERATIONS[method], query.get("username", ""), token]
    if "signature_expiration" in query:
        parts.append(query["signature_expiration"])
    digest = hashlib.sha256(":".join(parts).encode(errors="replace")).digest()
    # A plus sign that nobody escaped has been decoded as a space.
    given = query.get("signature", "").replace(" ", "+").encode(errors="replace")
    return hmac.compare_digest(given, b"v1_" + base64.b64encode(digest).rstrip(b"="))


def expired(query: Mapping[str, str]) -> bool:
    """An expiry that is no number counts as past."""
    try:
        return "signature_expiration" in query and int(query["signature_expiration"]) < time.time()
    except ValueError:
        return True
