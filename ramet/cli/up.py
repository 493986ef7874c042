"""`ramet up`: the control plane and a host agent in one process."""

import asyncio
import logging
import os
import resource
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog
import uvicorn

from controlplane.api.app import create_app
from controlplane.assembly import open_plane
from controlplane.hosts import Host
from controlplane.plane import Plane
from controlplane.reconciler import Reconciler
from hostagent import api as agent_api
from hostagent.assembly import open_host
from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.templates.base import ensure_built
from ramet import home
from ramet.config import Settings
from ramet.errors import RametError, SetupError
from ramet.progress import console, step

# The SDK reuses idle connections for 300 s, and does not retry a request that meets one as it closes.
KEEP_ALIVE_S = 640
LAST_REQUESTS_S = 2


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ours to handle: uvicorn would wait for streams that end only when their sandboxes are paused."""
        yield


def prepare_process(settings: Settings) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(
                colors=console.is_terminal, exception_formatter=structlog.dev.plain_traceback
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)  # It calls every VM's end an error.
    os.umask(0o077)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Threads that compare pages hold the GIL, and by default the event loop would wait 5 ms for it every time.
    sys.setswitchinterval(0.0005)


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.bind else socket.AF_INET
    try:
        listener = socket.create_server((settings.bind, settings.port), family=family, backlog=4096)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(f"Cannot listen on {settings.bind} port {settings.port}: {cause}. Try --port.") from None
    # Connections inherit it. Without it, a command's second frame waits 40 ms for the first one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _pause_when_told(plane: Plane, stop: asyncio.Event) -> int:
    """Returns how many sandboxes could not be paused."""
    await stop.wait()
    with step("Pausing running sandboxes"):
        failures = await Reconciler(plane).pause_everything()
    stop.clear()
    return failures


async def _serve(settings: Settings, listener: socket.socket, url: str) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    stop = asyncio.Event()
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in signals:
        loop.add_signal_handler(number, task.cancel)
    key, token = home.api_key(settings), secrets.token_hex(32)
    async with open_host(settings) as host:
        link, base = Host("local", agent_api.create_app(host.agent, token), token), host.base_template
        async with open_plane(settings.home / "ramet.db", link, key, base.id, base.resources) as plane:
            config = uvicorn.Config(
                create_app(plane, home.domain_of(url)),
                http="httptools",
                ws="none",
                lifespan="off",
                log_level="error",
                proxy_headers=False,
                timeout_keep_alive=KEEP_ALIVE_S,
                timeout_graceful_shutdown=LAST_REQUESTS_S,
            )
            server = _Server(config)
            for number in signals:
                loop.add_signal_handler(number, stop.set)
            serving = asyncio.create_task(server.serve([listener]))
            serving.add_done_callback(lambda _: stop.set())
            console.print(f"Engine:  QEMU {host.engine.identity.version} with {host.acceleration}")
            console.print(f"Network: {host.network}\nHome:    {settings.home}")
            console.print(f'Ramet is ready at {url}. In another shell, run: eval "$(ramet env)"')
            if lost := await _pause_when_told(plane, stop):
                plane.accepting = True
                console.print(
                    f"{lost} sandboxes could not be paused, so Ramet goes on. Mend the cause above and stop it again: "
                    "it will then stop even if they are lost."
                )
                lost = await _pause_when_told(plane, stop)
            server.should_exit = True
            await serving
    if lost:
        raise RametError(f"{lost} sandboxes could not be paused and are lost. The log above says why.")


def up(settings: Settings) -> None:
    prepare_process(settings)
    with home.locked(settings), _listen(settings) as listener:
        url = home.url_of(settings.bind, listener.getsockname()[1])
        home.record_url(settings, url)
        with suppress(asyncio.CancelledError):  # A signal came before anything ran.
            asyncio.run(_serve(settings, listener, url))


def prepare(settings: Settings) -> None:
    prepare_process(settings)
    console.print(f"The base template is in {asyncio.run(ensure_built(settings, Qcow2Disks())).directory}.")
