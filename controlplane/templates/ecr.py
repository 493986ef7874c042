"""Trades an AWS access key for the password of an ECR registry, as `aws ecr get-login-password` does."""

import base64
import hashlib
import hmac
import re
from datetime import UTC, datetime

import httpx

from ramet.build_wire import BadImage, Login, RegistryUnavailable
from ramet.errors import InvalidRequest

TIMEOUT_S = 30
_ECR_HOST = re.compile(r"[0-9]{12}\.dkr\.ecr(?:-fips)?\.[a-z0-9-]+\.(amazonaws\.com(?:\.cn)?)")
_BODY = b"{}"


def signed_headers(host: str, region: str, key_id: str, secret: str, at: datetime) -> dict[str, str]:
    """For GetAuthorizationToken, by AWS Signature Version 4."""
    headers = {  # In order of name, as they are signed.
        "content-type": "application/x-amz-json-1.1",
        "host": host,
        "x-amz-date": f"{at:%Y%m%dT%H%M%SZ}",
        "x-amz-target": "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
    }
    names, lines = ";".join(headers), "".join(f"{name}:{value}\n" for name, value in headers.items())
    request = "\n".join(("POST", "/", "", lines, names, hashlib.sha256(_BODY).hexdigest()))
    scope = f"{at:%Y%m%d}/{region}/ecr/aws4_request"
    text = "\n".join(("AWS4-HMAC-SHA256", headers["x-amz-date"], scope, hashlib.sha256(request.encode()).hexdigest()))
    signature = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        signature = hmac.digest(signature, part.encode(), "sha256")
    proof = f"Credential={key_id}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {proof}"}


def _endpoint_for(registry: str, region: str) -> str:
    if not (found := _ECR_HOST.fullmatch(registry)):
        raise InvalidRequest(
            f"{registry} is not an ECR registry, which is ACCOUNT.dkr.ecr.REGION.amazonaws.com. If it stands for one, "
            'use from_image with the username "AWS" and what `aws ecr get-login-password` prints.'
        )
    return f"https://api.ecr.{region}.{found[1]}"


async def log_in(endpoint: str | None, registry: str, region: str, key_id: str, secret: str) -> Login:
    url = httpx.URL(endpoint or _endpoint_for(registry, region))
    headers = signed_headers(url.netloc.decode(), region, key_id, secret, datetime.now(UTC))
    try:
        async with httpx.AsyncClient(timeout=TIMEOUT_S) as client:
            response = await client.post(url, headers=headers, content=_BODY)
    except httpx.HTTPError as error:
        raise RegistryUnavailable(f"ECR at {url.host} cannot be reached: {type(error).__name__}: {error}") from None
    try:
        answer = response.json()
        if response.is_client_error and "Throttling" not in answer["__type"]:
            raise BadImage(f"AWS gave no password for {registry} to the key {key_id}: {answer['__type'][:200]}.")
        token = base64.b64decode(answer["authorizationData"][0]["authorizationToken"]).decode()
        username, password = token.split(":", 1)
    except (ValueError, LookupError, TypeError):
        raise RegistryUnavailable(f"ECR at {url.host} answered {response.status_code}, with no password.") from None
    return Login(username=username, password=password)
