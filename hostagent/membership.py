"""Joins a cluster and stays in it. ramet/join_wire.py describes the exchange."""

import asyncio
import random
import secrets
import ssl
import time
from collections.abc import Callable

import httpx
import structlog
from cryptography import x509
from pydantic import ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from hostagent.identity import advertised, load_identity
from hostagent.workers.calls import Credentials
from ramet import join_wire
from ramet.cluster_tls import key_from_pem, mutual_context
from ramet.config import Settings
from ramet.errors import Busy, RametError, SetupError
from ramet.join_wire import JOIN_PATH, PROOF_HEADER, SIGNATURE_HEADER, JoinAnswer, JoinRequest, OtherCluster
from ramet.tasks import log_failure
from ramet.wire import Failure

log = structlog.get_logger()

ANSWER_WAIT_S = 10
FIRST_RETRY_S = 0.25
LAST_RETRY_S = 5
CHECK_INTERVAL_S = 1


def join_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.rstrip("/") + JOIN_PATH)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise SetupError("RAMET_JOIN_URL must list URLs of control planes, such as http://10.0.0.5:4747.")
    return url


def _refusal(where: str, response: httpx.Response) -> RametError:
    try:
        message = Failure.model_validate_json(response.content).message
    except ValidationError:  # A load balancer with no control plane behind it answers too.
        return Busy(f"{where} answered {response.status_code}, and not as a control plane would.")
    if response.status_code == 404:
        return SetupError(f"The Ramet at {where} takes no hosts. Give it RAMET_JOIN_TOKEN_FILE.")
    if response.status_code == 429 or response.is_server_error:
        return Busy(f"{where} cannot take a host now: {message}")
    return SetupError(f"{where} refuses this host: {message}")


class Membership:
    def __init__(self, settings: Settings, token: str) -> None:
        self._settings, self._token = settings, token
        self._urls = [join_url(text) for text in settings.join_url]
        self.address, self.port = advertised(settings)
        self._identity = load_identity(settings)
        self.host_id, self._key = self._identity.host_id, key_from_pem(self._identity.key)
        self._current = self._context(self._identity.granted) if self._identity.granted else None
        self._renew_at = 0.0  # At once after a restart, since the address may have changed.
        self._called_at = time.monotonic()
        self._on_renewal: Callable[[Credentials], None] | None = None

    def share(self, with_whom: Callable[[Credentials], None]) -> None:
        """Now, and at each renewal."""
        granted, self._on_renewal = self._identity.granted, with_whom
        assert granted is not None
        with_whom(Credentials(granted.authority, granted.certificate, self._identity.key))

    def _context(self, granted: JoinAnswer) -> ssl.SSLContext:
        return mutual_context(granted.authority, granted.certificate, self._key, serves=True)

    async def tls(self) -> ssl.SSLContext:
        """Waits for a control plane only if the host has never joined. The context takes up each renewal."""
        if self._current is None:
            await self._persist(despite_refusal=False)
        assert self._current is not None
        self._current.sni_callback = lambda connection, *_: setattr(connection, "context", self._current)
        return self._current

    def noting_calls(self, app: ASGIApp) -> ASGIApp:
        async def noting(scope: Scope, receive: Receive, send: Send) -> None:
            self._called_at = time.monotonic()
            await app(scope, receive, send)

        return noting

    async def keep(self) -> None:
        """Join again when a renewal is due, and when nobody calls: the cluster may have lost track of the host."""
        while True:
            forgotten = time.monotonic() - self._called_at > 2 * self._settings.host_silent_s
            if forgotten or time.time() >= self._renew_at:
                try:
                    await self._persist(despite_refusal=True)
                except Exception as error:
                    log_failure("renewing the host's certificate", error)
                    await asyncio.sleep(LAST_RETRY_S)
            await asyncio.sleep(CHECK_INTERVAL_S)

    async def _persist(self, *, despite_refusal: bool) -> None:
        wait_s, told = FIRST_RETRY_S, set[tuple[str, type]]()
        # The system's authorities, for a URL with https.
        async with httpx.AsyncClient(verify=ssl.create_default_context(), trust_env=False, timeout=None) as client:
            while True:
                errors = []
                for url in random.sample(self._urls, len(self._urls)):
                    try:
                        return await self._take(await self._ask(client, url))
                    except (Busy, SetupError) as error:
                        errors.append((str(url), error))
                for where, failure in errors:
                    if isinstance(failure, SetupError) and not despite_refusal:
                        raise failure
                    if (where, type(failure)) not in told:
                        told.add((where, type(failure)))
                        log.warning("cannot join the cluster yet; trying on", cause=str(failure))
                await asyncio.sleep(wait_s * random.uniform(0.5, 1))
                wait_s = min(2 * wait_s, LAST_RETRY_S)

    async def _ask(self, client: httpx.AsyncClient, url: httpx.URL) -> JoinAnswer:
        granted, where = self._identity.granted, url.netloc.decode()
        request = JoinRequest(
            host_id=self.host_id,
            address=self.address,
            port=self.port,
            public_key=self._key.public_key().public_bytes_raw().hex(),
            at=int(time.time()),
            nonce=secrets.token_hex(16),
            authority=granted.authority if granted else None,
            cluster_id=granted.cluster_id if granted else None,
        )
        body = request.model_dump_json().encode()
        headers = {
            PROOF_HEADER: join_wire.request_proof(self._token, body),
            SIGNATURE_HEADER: self._key.sign(body).hex(),
        }
        try:
            async with asyncio.timeout(ANSWER_WAIT_S):
                response = await client.post(url, content=body, headers=headers)
        except (httpx.RequestError, TimeoutError) as error:
            raise Busy(f"{where} does not answer: {str(error) or 'it timed out'}.") from None
        if response.status_code != 200:
            raise _refusal(where, response)
        expected = join_wire.answer_proof(self._token, body, response.content)
        if not join_wire.proves(response.headers.get(PROOF_HEADER), expected):
            raise SetupError(f"{where} did not prove that it has the join token. Check RAMET_JOIN_URL.")
        answer = JoinAnswer.model_validate_json(response.content)
        # Only the authority that is taken here can call the agent, so no other database gets to command it.
        if request.cluster_id and answer.cluster_id != request.cluster_id:
            raise SetupError(f"{where}: {OtherCluster.of(self.host_id, request.cluster_id, answer.cluster_id)}")
        return answer

    async def _take(self, granted: JoinAnswer) -> None:
        self._current = self._context(granted)
        self._identity = self._identity.model_copy(update={"granted": granted})
        if self._on_renewal:
            self.share(self._on_renewal)
        await asyncio.to_thread(self._identity.save, self._settings)
        expires = x509.load_pem_x509_certificate(granted.certificate.encode()).not_valid_after_utc
        self._renew_at, self._called_at = (time.time() + expires.timestamp()) / 2, time.monotonic()
        log.info("joined the cluster", host=self.host_id, certificate_until=expires.isoformat())
