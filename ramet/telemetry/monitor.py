"""Metrics and health checks, on a listener of their own that asks for no key.

It shares the service's event loop, so that a service which is stuck fails its liveness check.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import prometheus_client
import uvicorn
from prometheus_client.core import GaugeMetricFamily, Metric, Sample
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from ramet import service
from ramet.heads import http_protocol

MAX_HEAD_KB = 16


def gauge(name: str, what: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(name, what, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


async def _no_gauges() -> list[Metric]:
    return []


@dataclass(frozen=True)
class Subject:
    """What a service tells its monitor."""

    hindrance: Callable[[], str | None] = lambda: None
    """Why it should get no new requests."""
    gauges: Callable[[], Awaitable[list[Metric]]] = _no_gauges
    """Read at each scrape, so that nothing is spent on them between two."""


def _added_up(samples: list[Sample]) -> list[Sample]:
    sums: dict[object, Sample] = {}
    for sample in samples:
        earlier = sums.get(key := (sample.name, *sample.labels.items()))
        sums[key] = sample._replace(value=sample.value + earlier.value) if earlier else sample
    return list(sums.values())


@dataclass(frozen=True)
class _Scrape:
    gauges: list[Metric]

    def collect(self) -> Iterable[Metric]:
        """Families of one name, as from several processes, are added up."""
        merged: dict[str, Metric] = {}
        for family in [*prometheus_client.REGISTRY.collect(), *self.gauges]:
            if (first := merged.setdefault(family.name, family)) is not family:
                first.samples = _added_up([*first.samples, *family.samples])
        return merged.values()


class Monitor:
    """An ASGI application."""

    def __init__(self) -> None:
        self._subjects: tuple[Subject, ...] = (Subject(lambda: "starting"),)

    @contextmanager
    def watching(self, *subjects: Subject) -> Iterator[None]:
        """For as long as the service serves."""
        self._subjects = subjects
        try:
            yield
        finally:
            self._subjects = (Subject(lambda: "stopping"),)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._answer(scope["method"], scope["path"]))(scope, receive, send)

    async def _answer(self, method: str, path: str) -> Response:
        match path if method in ("GET", "HEAD") else None:
            case "/livez":
                return PlainTextResponse("ok\n")
            case "/readyz":
                hindrance = next(filter(None, (subject.hindrance() for subject in self._subjects)), None)
                return PlainTextResponse(f"{hindrance or 'ok'}\n", 503 if hindrance else 200)
            case "/metrics":
                scrape = _Scrape([family for subject in self._subjects for family in await subject.gauges()])
                text = await asyncio.to_thread(prometheus_client.generate_latest, scrape)
                return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
        return PlainTextResponse("This port serves GET /livez, /readyz and /metrics.\n", 404)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """It answers until the service has stopped."""
        yield


@asynccontextmanager
async def monitoring(address: str, port: int | None) -> AsyncIterator[Monitor]:
    """Open it first: a service that takes minutes to start is alive meanwhile. With no port nothing listens."""
    monitor = Monitor()
    if port is None:
        yield monitor
        return
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    config = uvicorn.Config(
        monitor,
        http=http_protocol(MAX_HEAD_KB),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=service.LAST_REQUESTS_S,
    )
    with service.bind(address, port, "Give each service a monitoring port of its own.") as listener:
        listener.listen()
        server = _Server(config)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield monitor
        finally:
            server.should_exit = True
            await task
