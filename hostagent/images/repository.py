"""Requests to one repository of a registry: logging in, following redirects, and trying again."""

import asyncio
import base64
import json
import math
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TypeVar

import httpcore
import httpx

from hostagent.images.destinations import Rules
from hostagent.images.documents import MAX_DOCUMENT_BYTES
from hostagent.images.pace import Pace, retry_after_s
from ramet.build_wire import BadImage, Login, RegistryRateLimited, RegistryUnavailable
from ramet.files import MIB

T = TypeVar("T")

MAX_REDIRECTS = 8
MAX_FAILURES = 5
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.25, 30
DOCUMENT_TIMEOUT_S = 60
_TIMEOUTS = {"timeout": {"connect": 15, "write": 30, "read": 60}}
_REDIRECTS = (301, 302, 303, 307, 308)
_BROKEN = (httpcore.NetworkError, httpcore.TimeoutException, httpcore.ProtocolError, ssl.SSLError, TimeoutError)
_PARAMETER = re.compile(r'\b(realm|service|scope)=(?:"([^"]*)"|([^\s,]*))', re.IGNORECASE)


class Setback(Exception):
    """Worth another try. The text is a clause."""

    def __init__(self, reason: str, wait_s: float | None = None) -> None:
        super().__init__(reason)
        self.wait_s = wait_s


class _SlowDown(Setback):
    pass


def header(response: httpcore.Response, name: bytes) -> str:
    return ", ".join(value.decode("latin-1") for key, value in response.headers if key.lower() == name)


async def read_document(response: httpcore.Response) -> bytes:
    data = bytearray()
    async with asyncio.timeout(DOCUMENT_TIMEOUT_S):
        async for chunk in response.aiter_stream():
            data += chunk
            if len(data) > MAX_DOCUMENT_BYTES:
                raise BadImage(f"The registry sent a document of over {MAX_DOCUMENT_BYTES // MIB} MiB.")
    return bytes(data)


def _origin(url: httpx.URL) -> tuple[str, bytes]:
    return url.scheme, url.netloc


@dataclass
class Repository:
    """No message here quotes a header, or more of a URL than its host, as the rest may be a secret."""

    pool: httpcore.AsyncConnectionPool
    rules: Rules
    pace: Pace
    host: str
    name: str
    login: Login | None = field(repr=False)
    patience_s: float
    is_mirror: bool
    _authorization: str = field(default="", repr=False)

    async def persist(self, attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = int) -> T:
        """Patience starts afresh each time that `progress` has grown."""
        best, failures, deadline = progress(), 0, time.monotonic() + self.patience_s
        while True:
            await self._wait_out_pause(deadline)
            try:
                return await attempt()
            except Setback as caught:
                setback = caught
            except _BROKEN as error:
                setback = self._broken(error)
            if progress() > best:
                best, failures, deadline = progress(), 0, time.monotonic() + self.patience_s
            wait_s = max(setback.wait_s or 0, min(FIRST_BACKOFF_S * 2 ** min(failures, 16), MAX_BACKOFF_S))
            failures += 1
            if isinstance(setback, _SlowDown):
                self.pace.pause(self.login, wait_s)
            elif failures >= MAX_FAILURES or time.monotonic() + wait_s > deadline:
                raise RegistryUnavailable(f"Cannot pull {self.name} from {self.host}: {setback}.")
            else:
                await asyncio.sleep(wait_s)

    async def _wait_out_pause(self, deadline: float) -> None:
        while wait_s := self.pace.pause_left_s(self.login):
            if time.monotonic() + wait_s > deadline:
                error = RegistryRateLimited(
                    f"{self.host} limits our pulls, and takes no more for {math.ceil(wait_s)} s. "
                    "RAMET_REGISTRY_PATIENCE_S says how long a pull waits."
                )
                error.retry_after_s = math.ceil(wait_s)
                raise error
            await asyncio.sleep(wait_s)

    def _broken(self, error: Exception) -> Setback:
        cause = error.args[0] if error.args else None
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise RegistryUnavailable(
                f"Cannot pull from {self.host}: a certificate is not trusted ({cause.verify_message}). "
                "RAMET_REGISTRY_CA_FILE names a private authority."
            ) from None
        if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise RegistryUnavailable(
                f"Cannot pull from {self.host}: it speaks no TLS, and RAMET_PLAIN_HTTP_REGISTRIES does not list it."
            ) from None
        if isinstance(error, httpcore.ConnectError):
            return Setback(f"cannot connect ({error})")
        return Setback("it did not answer in time" if "Timeout" in type(error).__name__ else "the connection broke")

    @asynccontextmanager
    async def get(self, path: str, what: str, headers: Mapping[str, str]) -> AsyncIterator[httpcore.Response]:
        """One attempt, which yields a 200 or a 206. `what` is its subject, for messages."""
        try:
            url = self.rules.url_of(self.host).copy_with(path=f"/v2/{self.name}/{path}")
        except httpx.InvalidURL:
            raise BadImage(f"{self.host} is not a registry's address.") from None
        async with AsyncExitStack() as opened:
            await self.pace.wait_turn()
            response, last = await self._follow(opened, url, headers, self._authorization)
            # Only the registry itself may ask for the login, not a host that it has sent us to.
            if response.status == HTTPStatus.UNAUTHORIZED and _origin(last) == _origin(url):
                await read_document(response)
                await self._log_in(header(response, b"www-authenticate"), what)
                await self.pace.wait_turn()
                response, _ = await self._follow(opened, url, headers, self._authorization)
            self._check(response, what)
            yield response

    async def _follow(
        self, opened: AsyncExitStack, first: httpx.URL, headers: Mapping[str, str], authorization: str
    ) -> tuple[httpcore.Response, httpx.URL]:
        url = first
        for _ in range(MAX_REDIRECTS):
            if refusal := self.rules.refusal(url):
                name = url.netloc.decode()[:200]
                route = "" if url.netloc == self.rules.url_of(self.host).netloc else f", to which {self.host} sends us"
                raise BadImage(f"Cannot pull from {name}{route}: {refusal}.")
            own = {"authorization": authorization} if authorization and _origin(url) == _origin(first) else {}
            response = await opened.enter_async_context(
                self.pool.stream(
                    "GET",
                    httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
                    headers=[*{"host": url.netloc.decode(), "user-agent": "ramet", **headers, **own}.items()],
                    extensions=_TIMEOUTS,
                )
            )
            if response.status not in _REDIRECTS:
                return response, url
            await read_document(response)
            try:
                url = url.join(header(response, b"location"))
            except (httpx.InvalidURL, ValueError):
                raise BadImage(f"{self.host} redirects to what is not a URL.") from None
        raise BadImage(f"{self.host} redirects over {MAX_REDIRECTS} times.")

    def _check(self, response: httpcore.Response, what: str) -> None:
        status = response.status
        if status == HTTPStatus.TOO_MANY_REQUESTS or status == HTTPStatus.REQUEST_TIMEOUT or status >= 500:
            kind = _SlowDown if status == HTTPStatus.TOO_MANY_REQUESTS else Setback
            raise kind(f"it answers {status}", retry_after_s(header(response, b"retry-after")))
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            cause = "the login is wrong or may not pull it" if self.login else "it needs a login"
            raise BadImage(f"{self.host} refuses {what}: it does not exist, or {cause}.")
        if status == HTTPStatus.NOT_FOUND:
            raise BadImage(f"{self.host} has no {what}.")
        if status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            raise BadImage(f"{self.host} answers {status} to a request for {what}.")

    async def _log_in(self, challenge: str, what: str) -> None:
        pair = self.login and f"{self.login.username}:{self.login.password}".encode(errors="replace")
        basic = f"Basic {base64.b64encode(pair).decode()}" if pair else ""
        if not (bearer := re.search(r"(?:^|,)\s?bearer\s", challenge, re.IGNORECASE)):
            self._authorization = basic
            return
        asked = {key.lower(): a or b for key, a, b in reversed(_PARAMETER.findall(challenge, bearer.end()))}
        try:
            realm = httpx.URL(asked.pop("realm", "")).copy_merge_params(
                {"scope": f"repository:{self.name}:pull"} | asked
            )
        except (httpx.InvalidURL, ValueError):
            raise BadImage(f"{self.host} names a token service that is not a URL.") from None
        async with AsyncExitStack() as opened:
            response, _ = await self._follow(opened, realm, {}, basic)
            self._check(response, what)
            answer = await read_document(response)
        with suppress(ValueError, AttributeError, TypeError, RecursionError):
            fields = json.loads(answer)
            if re.fullmatch(r"[!-~]+", token := fields.get("token") or fields.get("access_token")):
                self._authorization = f"Bearer {token}"
                return
        raise Setback("its token service gives no token")
