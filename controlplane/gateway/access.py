"""Who may reach a sandbox. Each check raises for a caller who may not."""

import hmac

from starlette.datastructures import Headers, QueryParams
from starlette.types import Scope

from controlplane.db.sandbox_row import SandboxRow
from ramet import signatures
from ramet.blame import Blame
from ramet.errors import RametError, Unauthenticated

TRAFFIC_TOKEN_HEADER = "e2b-traffic-access-token"
ACCESS_TOKEN_HEADER = "x-access-token"
# The code interpreter's server checks nothing itself, and its client sends the access token on this one route.
_RUNS_CODE = (49999, "/execute")


class TrafficForbidden(RametError):
    status = 403
    code = "traffic_forbidden"
    blame = Blame.WORKLOAD


def check_access_token(scope: Scope, row: SandboxRow) -> None:
    given = Headers(scope=scope).get(ACCESS_TOKEN_HEADER, "")
    if row.access_token and not hmac.compare_digest(given.encode(), row.access_token.encode()):
        raise Unauthenticated("The sandbox's access token (X-Access-Token) is missing or wrong.")


def check_port(scope: Scope, row: SandboxRow, port: int) -> None:
    if not row.options.public_traffic:
        given = Headers(scope=scope).get(TRAFFIC_TOKEN_HEADER)
        if not (given and hmac.compare_digest(given.encode(), (row.traffic_token or "").encode())):
            fault = "invalid" if given else "missing"
            raise TrafficForbidden(
                f"The sandbox is secured with a traffic access token, and the header {TRAFFIC_TOKEN_HEADER} is {fault}."
            )
    if (port, scope["path"]) == _RUNS_CODE:
        check_access_token(scope, row)


def check_protocol(scope: Scope, row: SandboxRow) -> None:
    """Only to decide on a resume. The host agent checks for itself."""
    query = QueryParams(scope["query_string"])
    if scope["path"].lstrip("/") != "files" or not signatures.signed_by(row.access_token, scope["method"], query):
        check_access_token(scope, row)
    elif signatures.expired(query):
        raise Unauthenticated("signature is already expired")
