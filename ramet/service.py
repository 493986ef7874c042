"""What every long-running process of Ramet does: listen, serve HTTP, tell systemd, and stop on a signal."""

import asyncio
import logging
import os
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ramet.config import Settings
from ramet.errors import SetupError
from ramet.heads import http_protocol
from ramet.upgrades import Upgrade

# The SDK reuses idle connections for 300 s, and does not retry a request that meets one as it closes.
KEEP_ALIVE_S = 640
LAST_REQUESTS_S = 2
LAST_WORK_S = 45
BACKLOG = 4096
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
AGENT_ADDRESS = "127.0.0.1"
MIN_TOKEN_LENGTH = 32
PROBE_IDLE_PEER_S = 120


def agent_token(settings: Settings) -> str:
    """The secret that the control plane shows to the host agent."""
    return _token("RAMET_AGENT_TOKEN_FILE", settings.agent_token_file)


def join_token(settings: Settings) -> str:
    """The secret that makes a host one of a cluster."""
    return _token("RAMET_JOIN_TOKEN_FILE", settings.join_token_file)


def _token(setting: str, path: Path | None) -> str:
    cure = "Make one with `openssl rand -hex 32`, and give it to both services."
    if path is None:
        raise SetupError(f"{setting} must name a file that holds a secret. {cure}")
    try:
        token = path.read_text(errors="replace").strip()
    except OSError as error:
        raise SetupError(f"Cannot read {setting}, {path}: {error.strerror}.") from None
    if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise SetupError(f"{path} must hold one line of {MIN_TOKEN_LENGTH} or more ASCII characters. {cure}")
    return token


def notify_ready() -> None:
    """Tell systemd, if it started this process as Type=notify."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
            notifier.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


def bind(address: str, port: int, cure: str) -> socket.socket:
    """A socket that refuses connections until it is served, so that a caller knows that nothing was sent."""
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit it. Without it, a command's second frame waits 40 ms for the first one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A quiet stream whose client has vanished would otherwise be held for as long as its sandbox lives.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_IDLE_PEER_S)
    try:
        listener.bind((address, port))
    except OSError as error:
        listener.close()
        raise SetupError(f"Cannot listen on {address} port {port}: {error.strerror}. {cure}") from None
    return listener


def on_stop_signal(action: Callable[[], object]) -> None:
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, action)


def run(main: Callable[[], Awaitable[None]]) -> None:
    """Run a service. A signal that comes before it serves cancels its start-up."""

    async def cancellable() -> None:
        task = asyncio.current_task()
        assert task is not None
        on_stop_signal(task.cancel)
        await main()

    with suppress(asyncio.CancelledError):
        asyncio.run(cancellable())


@dataclass(frozen=True)
class Front:
    """What the service that clients reach has beyond the others."""

    tls: ssl.SSLContext | None
    trusted_proxies: tuple[str, ...]
    max_header_kb: int

    def options(self) -> dict[str, Any]:
        return {
            "http": http_protocol(self.max_header_kb),
            "ws": Upgrade,
            "proxy_headers": True,
            "forwarded_allow_ips": list(self.trusted_proxies),
            "ssl_context_factory": (lambda *_: self.tls) if self.tls else None,
        }


def _is_news(record: logging.LogRecord) -> bool:
    """Leaving a response unfinished is how a handler passes on that a stream was cut."""
    return "without completing response" not in str(record.msg)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, **options: Any) -> None:
        options = {"http": "httptools", "ws": "none", "proxy_headers": False, **options}
        config = uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            log_level="error",
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=LAST_WORK_S + 2 * LAST_REQUESTS_S,
            **options,
        )
        config.load()
        super().__init__(config)
        logging.getLogger("uvicorn.error").addFilter(_is_news)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ours to handle: uvicorn would wait for streams that end only with their sandboxes."""
        yield

    async def take(self, connection: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Serve a connection that was accepted elsewhere."""
        if self.should_exit:
            return connection.close()
        protocol = partial(HttpToolsProtocol, self.config, self.server_state, {})
        with suppress(OSError):  # A caller that hangs up, or fails the handshake.
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection, ssl=tls)
        return None

    def cut(self) -> None:
        """Handlers see a client that hung up, which they know how to end on."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @asynccontextmanager
    async def running(
        self, finish_work: Callable[[], Awaitable[None]] | None = None, listener: socket.socket | None = None
    ) -> AsyncIterator[asyncio.Event]:
        """Yields an event that is set if it stops by itself.

        On the way out no new request is taken, `finish_work` gets LAST_WORK_S, and connections still open are then cut.
        """
        stop, task = asyncio.Event(), asyncio.create_task(self.serve([listener] if listener else []))
        task.add_done_callback(lambda _: stop.set())
        try:
            yield stop
        finally:
            self.should_exit = True
            if finish_work:
                with suppress(TimeoutError):
                    await asyncio.wait_for(finish_work(), LAST_WORK_S)
            await asyncio.wait([task], timeout=LAST_REQUESTS_S)
            self.cut()
            await task


def announce(stop: asyncio.Event) -> None:
    """Report readiness. From here on a stop signal sets the event."""
    on_stop_signal(stop.set)
    notify_ready()


@asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    finish_work: Callable[[], Awaitable[None]] | None = None,
    front: Front | None = None,
) -> AsyncIterator[asyncio.Event]:
    """Serve `app` as `Server.running` does, report readiness, and yield an event that a stop signal sets."""
    server = Server(app, **(front.options() if front else {}))
    listener.listen(BACKLOG)
    async with server.running(finish_work, listener) as stop:
        announce(stop)
        yield stop
