"""Whether a request's token or its signature lets it into its sandbox."""

import hmac

from starlette.requests import Request

from hostagent.envd.errors import ExpiredSignature
from ramet.errors import Unauthenticated
from ramet.signatures import expired, signed_by


def invalid_signature() -> Unauthenticated:
    return Unauthenticated("invalid signature: the URL was changed, or its sandbox is not running.")


def admit(access_token: str, request: Request, path: str) -> bool:
    """Returns whether it was a signature that let the request in. A sandbox with no token is open to all."""
    token, query = request.headers.get("x-access-token", ""), request.query_params
    if not access_token or hmac.compare_digest(token.encode(), access_token.encode()):
        return False
    if path != "/files" or "signature" not in query:
        raise Unauthenticated("The sandbox's access token (X-Access-Token) is missing or wrong.")
    if not signed_by(access_token, request.method, query):
        raise invalid_signature()
    if expired(query):
        raise ExpiredSignature
    return True
