"""`ramet controlplane`: the API, in front of a host agent that is another process, or of a cluster's hosts."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from functools import partial

from controlplane.api.app import create_app
from controlplane.assembly import open_plane
from controlplane.fleet.members import LOCAL
from controlplane.hosts import Host
from controlplane.monitoring import subject
from controlplane.plane import Plane
from ramet import home, service
from ramet.certificates import server_context
from ramet.cli.process import prepare_process
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.progress import console
from ramet.remote_agent import RemoteAgent
from ramet.telemetry.monitor import monitoring


@dataclass(frozen=True)
class Entrance:
    listener: socket.socket
    front: service.Front
    url: str


@contextmanager
def api_listener(settings: Settings, cure: str) -> Iterator[Entrance]:
    """Records its URL for `ramet env`. A client that comes early waits, and is not refused."""
    front = service.Front(server_context(settings), settings.trusted_proxies, settings.max_header_kb)
    with service.bind(settings.bind, settings.port, cure) as listener:
        listener.listen(service.BACKLOG)
        url = home.url_of(settings, listener.getsockname()[1])
        home.record_url(settings, url)
        yield Entrance(listener, front, url)


@asynccontextmanager
async def serving_api(
    settings: Settings, host: Host | None, entrance: Entrance
) -> AsyncIterator[tuple[Plane, asyncio.Event]]:
    """Also yields the event that a stop signal sets."""
    async with (
        open_plane(settings, host, home.api_key(settings)) as plane,
        service.serving(
            create_app(plane, home.domain_of(entrance.url)), entrance.listener, plane.drain, entrance.front
        ) as stop,
    ):
        yield plane, stop


async def _serve(settings: Settings, token: str | None, entrance: Entrance) -> None:
    with closing(RemoteAgent(service.AGENT_ADDRESS, settings.agent_port)) as agent:
        async with (
            monitoring(settings.monitor_bind, settings.monitor_port) as monitor,
            serving_api(settings, Host(LOCAL, agent, token) if token else None, entrance) as (plane, stop),
        ):
            with monitor.watching(subject(plane)):
                console.print(f"Home:    {settings.home}\nThe control plane is ready at {entrance.url}.")
                await stop.wait()


def _agent_token(settings: Settings) -> str | None:
    """None in a cluster."""
    if settings.join_token_file is None:
        return service.agent_token(settings)
    service.join_token(settings)
    if settings.database_url is None:
        raise SetupError("A cluster's control planes share a PostgreSQL database. Set RAMET_DATABASE_URL.")
    return None


def serve_control_plane(settings: Settings) -> None:
    prepare_process(settings)
    token = _agent_token(settings)
    with home.locked(settings), api_listener(settings, "Set RAMET_PORT.") as entrance:
        service.run(partial(_serve, settings, token, entrance))
