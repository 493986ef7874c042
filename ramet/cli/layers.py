"""`ramet layers`: the layer endpoint, in a process of its own so that running guests outlive their agent."""

from hostagent.snapshots import endpoint
from ramet import service
from ramet.blobs.directory import DirectoryStore
from ramet.cli.process import prepare_process
from ramet.config import Settings
from ramet.progress import console


def serve_layers(settings: Settings) -> None:
    prepare_process(settings)
    secret = endpoint.secret(settings)
    app = endpoint.LayerEndpoint(DirectoryStore(settings.home / "blobs"), secret)
    cure = "Stop what uses it, or set RAMET_LAYERS_PORT for both this command and the host agent."
    with service.bind(endpoint.HOST, settings.layers_port, cure) as listener:

        async def serve() -> None:
            async with service.serving(app, listener) as stop:
                console.print(f"Serving layers on {endpoint.HOST} port {settings.layers_port}.")
                await stop.wait()

        service.run(serve)
