"""The paths of routes, with ids and names in them."""

from urllib.parse import quote

from ramet.audit_wire import API_PREFIX
from ramet.errors import InvalidRequest


def e2b_path(*parts: str) -> str:
    if any(part in ("", ".", "..") for part in parts):
        raise InvalidRequest("An id or a name is empty, or only dots.")
    return "".join(f"/{quote(part, safe='')}" for part in parts)


def path_of(*parts: str) -> str:
    """Of one of Ramet's own routes."""
    return API_PREFIX + e2b_path(*parts)
