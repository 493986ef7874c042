"""`ramet layers`: the layer endpoint, in a process of its own so that running guests outlive their agent."""

import os
import socket

import uvicorn

from hostagent.snapshots import endpoint
from ramet.blobs.directory import DirectoryStore
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.progress import console

# Longer than overlaybd keeps an idle connection, so that no read meets one as it closes.
KEEP_ALIVE_S = 640
LAST_REQUESTS_S = 2


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((endpoint.HOST, port), backlog=4096)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {endpoint.HOST} port {port}: {os.strerror(error.errno or 0)}. "
            "Stop what uses it, or set RAMET_LAYERS_PORT for both this command and the host agent."
        ) from None
    # Connections inherit it. Without it, a short body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve_layers(settings: Settings) -> None:
    """Until SIGTERM or SIGINT."""
    secret = endpoint.secret(settings)
    config = uvicorn.Config(
        endpoint.LayerEndpoint(DirectoryStore(settings.home / "blobs"), secret),
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,  # Paths have the secret in them.
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=LAST_REQUESTS_S,
    )
    with _listen(settings.layers_port) as listener:
        console.print(f"Serving the layers of {settings.home} on {endpoint.HOST} port {settings.layers_port}.")
        uvicorn.Server(config).run([listener])
