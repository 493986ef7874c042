"""`ramet hostagent`: this host's sandboxes, for a control plane that is another process."""

import asyncio
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from hostagent.agent import HostAgent
from hostagent.api import create_app
from hostagent.assembly import Host, open_host
from hostagent.monitoring import subject
from hostagent.workers import door
from ramet import home, service
from ramet.cli.process import prepare_process
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.progress import console
from ramet.tasks import Background
from ramet.telemetry.monitor import Subject, monitoring

if TYPE_CHECKING:
    from hostagent.membership import Membership

DRAIN_POLL_S = 0.05


def describe(settings: Settings, host: Host) -> None:
    console.print(f"Engine:  {host.engine_description}\nNetwork: {host.network}\nHome:    {settings.home}")


async def _finish_starts_and_captures(agent: HostAgent) -> None:
    while agent.report().busy:
        await asyncio.sleep(DRAIN_POLL_S)


@dataclass(frozen=True)
class _Access:
    """Who may call the agent: the holder of a token on this machine, or a cluster's control planes."""

    address: str
    token: str | None = None
    membership: "Membership | None" = None


def _access(settings: Settings) -> _Access:
    if not settings.join_url:
        if settings.join_token_file and not settings.agent_token_file:
            raise SetupError("To join a cluster, set RAMET_JOIN_URL to the URLs of its control planes.")
        return _Access(service.AGENT_ADDRESS, service.agent_token(settings))
    if not settings.shares_store:
        raise SetupError(
            "A cluster's host needs the store that all its hosts share. Set RAMET_S3_URL or RAMET_SHARED_DIR, or both."
        )
    from hostagent.membership import Membership  # Only a cluster pays for importing `cryptography`.

    return _Access(settings.agent_bind, membership=Membership(settings, service.join_token(settings)))


async def _serve(settings: Settings, access: _Access, listener: socket.socket) -> None:
    async with AsyncExitStack() as stack:
        monitor = await stack.enter_async_context(monitoring(settings.monitor_bind, settings.monitor_port))
        # Before minutes go into the template, so that a wrong token is named at once.
        tls = await access.membership.tls() if access.membership else None
        # It answers only between adopting and letting go. A report from outside that time would call sandboxes lost.
        host = await stack.enter_async_context(open_host(settings, keep_vms=True))
        app, crew = create_app(host.agent, access.token), host.agent.runs.crew
        crew.serve(access.token)
        if membership := access.membership:
            app, background = membership.noting_calls(app), Background()
            membership.share(crew.renew)
            stack.push_async_callback(background.close)
            background.start("staying in the cluster", membership.keep())
        finish = partial(_finish_starts_and_captures, host.agent)
        stop = await stack.enter_async_context(door.serving(app, listener, finish, tls, crew))
        with monitor.watching(subject(host.agent), Subject(gauges=crew.metrics)):
            describe(settings, host)
            name = f"Host {membership.host_id}" if membership else "The host agent"
            console.print(f"{name} is ready on {access.address} port {settings.agent_port}.")
            await stop.wait()
            await host.agent.runs.departure.on_stop(stop)


def serve_host_agent(settings: Settings) -> None:
    prepare_process(settings)
    with home.locked(settings):
        access = _access(settings)
        cure = f"Set RAMET_AGENT_PORT{' or RAMET_AGENT_BIND' if access.membership else ' for both services'}."
        with service.bind(access.address, settings.agent_port, cure) as listener:
            service.run(partial(_serve, settings, access, listener))
