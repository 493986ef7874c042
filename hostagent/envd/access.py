"""Which sandbox a request is for, and whether its token or its signature lets it in."""

import hmac

from starlette.requests import Request

from hostagent.envd.errors import ExpiredSignature
from hostagent.runs import Run, Runs
from ramet.errors import Unauthenticated
from ramet.signatures import expired, signed_by
from ramet.wire import SANDBOX_ID_HEADER


def _invalid_signature() -> Unauthenticated:
    return Unauthenticated("invalid signature: the URL was changed, or its sandbox is not running.")


def find_run(runs: Runs, request: Request) -> Run:
    if SANDBOX_ID_HEADER in request.headers:
        return runs.find(request.headers[SANDBOX_ID_HEADER])
    # With E2B_SANDBOX_URL a signed URL names no sandbox.
    if "signature" not in request.query_params:
        raise Unauthenticated("The URL is not signed, and neither its host nor E2b-Sandbox-Id names a sandbox.")
    for run in runs.running.values():
        if signed_by(run.access_token, request.method, request.query_params):
            return run
    raise _invalid_signature()


def admit(run: Run, request: Request, path: str) -> bool:
    """Returns whether it was a signature that let the request in. A sandbox with no token is open to all."""
    token, query = request.headers.get("x-access-token", ""), request.query_params
    if not run.access_token or hmac.compare_digest(token.encode(), run.access_token.encode()):
        return False
    if path != "/files" or "signature" not in query:
        raise Unauthenticated("The sandbox's access token (X-Access-Token) is missing or wrong.")
    if not signed_by(run.access_token, request.method, query):
        raise _invalid_signature()
    if expired(query):
        raise ExpiredSignature
    return True
