"""A worker's process. It lives for as long as its channel to the agent, whose descriptor is its argument."""

import asyncio
import signal
import socket
import ssl
import sys

import prometheus_client
from prometheus_client.core import Metric

from hostagent.audit.trail import Entry
from hostagent.guest.frames import Kind
from hostagent.workers.calls import DROPPED, AgentSide, Credentials, Offer, WorkerSide
from hostagent.workers.channel import Channel
from hostagent.workers.tenant import Tenant
from hostagent.workers.traffic import Traffic
from ramet import service
from ramet.config import Settings
from ramet.errors import RametError
from ramet.tasks import Background
from ramet.telemetry.logs import configure_logs
from ramet.telemetry.metrics import REQUEST_SECONDS, REQUESTS
from ramet.traffic_wire import WORKERS_HEADER

NEWS_INTERVAL_S = 0.25
RECORD_INTERVAL_S = 0.05


class Worker(WorkerSide):
    def __init__(self, end: socket.socket) -> None:
        self.is_over, self._has_to_stop = asyncio.Event(), asyncio.Event()
        self._channel, self._background = Channel(end, self, self.is_over.set), Background()
        self._tenants: dict[int, Tenant] = {}
        self._offered: dict[str, Tenant] = {}
        self._with_news: set[Tenant] = set()
        self._entries: list[tuple[str, Entry]] = []
        self._tls: ssl.SSLContext | None = None

    async def start(self, settings: Settings) -> None:
        self._settings = settings
        configure_logs(settings)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

    def serve(self, token: str | None, workers: int) -> None:
        traffic = Traffic(self._channel, self._offered, self._settings, token)
        self._server, self._needs_tls = service.Server(traffic, headers=[(WORKERS_HEADER, str(workers))]), token is None

        async def until_stopped() -> None:
            async with self._server.running():
                await self._has_to_stop.wait()

        self._background.start("serving", until_stopped())

    def renew(self, credentials: Credentials) -> None:
        from ramet.cluster_tls import key_from_pem, mutual_context  # Only a cluster pays for importing `cryptography`.

        authority, certificate, key = credentials
        self._tls = mutual_context(authority, certificate, key_from_pem(key), serves=True)

    def take(self, connection: socket.socket) -> None:
        if self._needs_tls and self._tls is None:
            connection.close()
        else:
            self._background.start("taking a connection", self._server.take(connection, self._tls))

    def stop_serving(self) -> None:
        self._has_to_stop.set()

    def _has_news(self, tenant: Tenant) -> None:
        if not self._with_news:
            asyncio.get_running_loop().call_later(NEWS_INTERVAL_S, self._send_news)
        self._with_news.add(tenant)

    def _send_news(self) -> None:
        if news := [tenant.news() for tenant in self._with_news if tenant.key in self._tenants]:
            self._channel.tell(AgentSide.note, news)
        self._with_news.clear()

    def _record(self, sandbox_id: str, entry: Entry) -> None:
        if not self._entries:
            asyncio.get_running_loop().call_later(RECORD_INTERVAL_S, self._send_entries)
        self._entries.append((sandbox_id, entry))

    def _send_entries(self) -> None:
        entries, self._entries = self._entries, []
        if entries:
            self._channel.tell(AgentSide.record, entries)

    async def catch_up(self) -> None:
        self._send_news()
        self._send_entries()

    async def metrics(self) -> list[Metric]:
        return [*REQUESTS.collect(), *REQUEST_SECONDS.collect()]

    def attach(self, key: int) -> None:
        self._tenants[key] = Tenant(self._channel, key, self._has_news, self._record)

    def offer(self, key: int, offer: Offer | None) -> None:
        if (tenant := self._tenants.get(key)) is None:
            return
        if offer:
            tenant.offer, self._offered[offer.sandbox_id] = offer, tenant
        elif hasattr(tenant, "offer") and self._offered.get(tenant.offer.sandbox_id) is tenant:
            del self._offered[tenant.offer.sandbox_id]

    def cancel_all(self, key: int, why: RametError) -> None:
        if tenant := self._tenants.get(key):
            tenant.guest.cancel_all(why)

    def close(self, key: int, why: RametError) -> None:
        self.offer(key, None)
        if tenant := self._tenants.pop(key, None):
            tenant.guest.close(why)
            self._channel.tell(AgentSide.note, [tenant.news()])
            self._channel.tell(AgentSide.closed, key)

    async def connect(self, key: int, maybe_torn: bool) -> None:
        if (tenant := self._tenants.get(key)) is None:
            raise RametError(DROPPED)
        await tenant.guest.link.connect(tenant.guest.dial_through_agent, maybe_torn=maybe_torn)

    def disconnect(self, key: int) -> None:
        if tenant := self._tenants.get(key):
            tenant.guest.link.disconnect()

    def send(self, key: int, kind: Kind, stream: int, payload: bytes) -> None:
        if tenant := self._tenants.get(key):
            tenant.guest.send_for_agent(kind, stream, payload)

    async def room(self, key: int) -> None:
        if tenant := self._tenants.get(key):
            await tenant.guest.link.room()

    def hold(self, key: int, held: bool) -> None:
        if tenant := self._tenants.get(key):
            (tenant.guest.link.hold if held else tenant.guest.link.release)()

    async def finish(self) -> None:
        """If the agent was killed, its clients must find their streams cut, as they would without workers."""
        if hasattr(self, "_server"):
            self._server.cut()
        for tenant in self._tenants.values():  # The next agent is about to dial.
            tenant.guest.link.close()
        self.stop_serving()
        await self._background.wait()


async def _work(end: socket.socket) -> None:
    worker = Worker(end)
    await worker.is_over.wait()
    await worker.finish()


if __name__ == "__main__":
    for number in service.STOP_SIGNALS:  # The agent, which gets a terminal's too, needs its workers while it stops.
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_work(socket.socket(fileno=int(sys.argv[1]))))
