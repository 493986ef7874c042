"""The secret by which a lone host knows its control plane."""

import hmac

from starlette.datastructures import Headers

from ramet.wire import AGENT_TOKEN_HEADER


def has_token(headers: Headers, token: str | None) -> bool:
    """With no token, the connection's TLS has said who calls."""
    return token is None or hmac.compare_digest(headers.get(AGENT_TOKEN_HEADER, "").encode(), token.encode())
