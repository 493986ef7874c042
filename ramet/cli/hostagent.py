"""`ramet hostagent`: this host's sandboxes, for a control plane that is another process."""

import asyncio
import socket
from functools import partial

from hostagent.agent import HostAgent
from hostagent.api import create_app
from hostagent.assembly import Host, open_host
from ramet import home, service
from ramet.cli.process import prepare_process
from ramet.config import Settings
from ramet.progress import console

DRAIN_POLL_S = 0.05


def describe(settings: Settings, host: Host) -> None:
    console.print(f"Engine:  {host.engine_description}\nNetwork: {host.network}\nHome:    {settings.home}")


async def _finish_starts_and_captures(agent: HostAgent) -> None:
    while agent.report().busy:
        await asyncio.sleep(DRAIN_POLL_S)


async def _serve(settings: Settings, token: str, listener: socket.socket) -> None:
    # It answers only between adopting and letting go. A report from outside that time would call sandboxes lost.
    async with open_host(settings, keep_vms=True) as host:
        finish = partial(_finish_starts_and_captures, host.agent)
        async with service.serving(create_app(host.agent, token), listener, finish) as stop:
            describe(settings, host)
            console.print(f"The host agent is ready on {service.AGENT_ADDRESS} port {settings.agent_port}.")
            await stop.wait()


def serve_host_agent(settings: Settings) -> None:
    prepare_process(settings)
    token, cure = service.agent_token(settings), "Set RAMET_AGENT_PORT for both services."
    with home.locked(settings), service.bind(service.AGENT_ADDRESS, settings.agent_port, cure) as listener:
        service.run(partial(_serve, settings, token, listener))
