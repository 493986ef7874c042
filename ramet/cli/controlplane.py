"""`ramet controlplane`: the API, in front of a host agent that is another process."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial

from controlplane.api.app import create_app
from controlplane.assembly import open_plane
from controlplane.hosts import Host
from controlplane.plane import Plane
from controlplane.remote_agent import RemoteAgent
from ramet import home, service
from ramet.cli.process import prepare_process
from ramet.config import Settings
from ramet.progress import console

HOST_ID = "local"


@contextmanager
def api_listener(settings: Settings, cure: str) -> Iterator[tuple[socket.socket, str]]:
    """Also yields its URL, which it records for `ramet env`. A client that comes early waits, and is not refused."""
    with service.bind(settings.bind, settings.port, cure) as listener:
        listener.listen(service.BACKLOG)
        url = home.url_of(settings.bind, listener.getsockname()[1])
        home.record_url(settings, url)
        yield listener, url


@asynccontextmanager
async def serving_api(
    settings: Settings, host: Host, listener: socket.socket, url: str
) -> AsyncIterator[tuple[Plane, asyncio.Event]]:
    """Also yields the event that a stop signal sets."""
    async with (
        open_plane(settings, host, home.api_key(settings)) as plane,
        service.serving(create_app(plane, home.domain_of(url)), listener, plane.drain) as stop,
    ):
        yield plane, stop


async def _serve(settings: Settings, token: str, listener: socket.socket, url: str) -> None:
    with closing(RemoteAgent(service.AGENT_ADDRESS, settings.agent_port)) as agent:
        async with serving_api(settings, Host(HOST_ID, agent, token), listener, url) as (_, stop):
            console.print(f"Home:    {settings.home}\nThe control plane is ready at {url}.")
            await stop.wait()


def serve_control_plane(settings: Settings) -> None:
    prepare_process(settings)
    token = service.agent_token(settings)
    with home.locked(settings), api_listener(settings, "Set RAMET_PORT.") as (listener, url):
        service.run(partial(_serve, settings, token, listener, url))
