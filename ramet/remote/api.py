"""The REST API. A call is repeated only where that cannot do a thing twice."""

import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import httpx
from pydantic import ValidationError

from ramet.errors import RametError, SetupError, from_code
from ramet.remote.endpoint import LOOPBACK, Endpoint
from ramet.wire import Failure

PATIENCE_S = 30
RETRY_INTERVAL_S = 0.5
TIMEOUT = httpx.Timeout(600, connect=30)
PAGE = 1000


class NoAnswer(SetupError):
    code = "no_answer"


def no_answer(url: str, cause: Exception) -> NoAnswer:
    return NoAnswer(f"Ramet does not answer at {url}: {cause or type(cause).__name__}. Is it running?")


def error_from(failure: Failure) -> RametError:
    return from_code(failure.error_code, failure.message, failure.code, failure.blame)


def error_of(response: httpx.Response) -> RametError:
    try:
        return error_from(Failure.model_validate_json(response.content))
    except ValidationError:
        return SetupError(f"{response.url.netloc.decode()} answered {response.status_code}, and not as Ramet would.")


@cache
def _authorities() -> ssl.SSLContext:
    """The system's, as for the SDK."""
    return ssl.create_default_context()


def http_options(url: str) -> dict[str, Any]:
    parsed = httpx.URL(url)
    # Loading the authorities takes longer than most commands, so plain HTTP gets a context that trusts none.
    verify = _authorities() if parsed.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    limits = httpx.Limits(max_connections=None)
    return {"base_url": url, "verify": verify, "trust_env": parsed.host not in LOOPBACK, "limits": limits}


class Api:
    """Safe to share between threads."""

    def __init__(self, endpoint: Endpoint, key: str) -> None:
        self.endpoint, self.key = endpoint, key
        self._http = httpx.Client(timeout=TIMEOUT, headers={"x-api-key": key}, **http_options(endpoint.url))
        self.to_sandboxes = httpx.Client(timeout=TIMEOUT, **http_options(endpoint.sandbox_url))
        self._has_answered = False

    def send(self, method: str, path: str, body: object = None, *, slow: bool = False, **query: Any) -> httpx.Response:
        """A Ramet that has answered before is given a moment to restart. A `slow` call has no deadline."""
        params = {name: value for name, value in query.items() if value is not None}
        deadline, timeout = time.monotonic() + PATIENCE_S, httpx.Timeout(None, connect=30) if slow else TIMEOUT
        while True:
            try:
                response = self._http.request(method, path, json=body, params=params, timeout=timeout)
            except httpx.TransportError as cause:
                error: RametError = no_answer(self.endpoint.url, cause)
                may_repeat = self._has_answered and (method == "GET" or isinstance(cause, httpx.ConnectError))
            else:
                self._has_answered = True
                if response.is_success:
                    return response
                error, may_repeat = error_of(response), response.headers.get("should-retry") == "true"
            if not may_repeat or time.monotonic() > deadline:
                raise error
            time.sleep(RETRY_INTERVAL_S)

    def call(self, method: str, path: str, body: object = None, *, slow: bool = False, **query: Any) -> Any:
        response = self.send(method, path, body, slow=slow, **query)
        return response.json() if response.content else None

    def pages(self, path: str, **query: Any) -> Iterator[Any]:
        """The entries of all of them."""
        token = None
        while True:
            response = self.send("GET", path, limit=PAGE, nextToken=token, **query)
            yield from response.json()
            if not (token := response.headers.get("x-next-token")):
                return

    @contextmanager
    def stream(self, path: str, **query: Any) -> Iterator[Iterator[bytes]]:
        params = {name: value for name, value in query.items() if value is not None}
        try:
            with self._http.stream("GET", path, params=params) as response:
                if not response.is_success:
                    response.read()
                    raise error_of(response)
                yield response.iter_bytes()
        except httpx.TransportError as cause:
            raise no_answer(self.endpoint.url, cause) from None

    def close(self) -> None:
        self._http.close()
        self.to_sandboxes.close()
