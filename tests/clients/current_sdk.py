"""The current Python SDK over TLS, and a WebSocket beside it. test_clients.py runs this."""

from pathlib import Path

import httpx
import trustme
from e2b import Sandbox
from websockets.sync.client import connect

with Sandbox.create() as sandbox:
    # Before the first request to it: had Ramet named no domain, that would go to E2B's.
    assert ".localhost:" in sandbox.get_host(8000)
    sandbox.files.write("server.py", (Path(__file__).parents[1] / "e2e/port_server.py").read_text())
    sandbox.files.write("server.pem", trustme.CA().issue_cert("guest.test").private_key_and_cert_chain_pem.bytes())
    assert next(iter(sandbox.commands.run("exec python3 -S server.py", background=True)))[0].startswith("ready")
    assert ["X-Forwarded-Proto", "https"] in httpx.get(f"https://{sandbox.get_host(8000)}").json()["headers"]
    with connect(f"wss://{sandbox.get_host(8001)}/socket") as socket:
        socket.send("x" * 500_000)
        assert (socket.recv(), socket.recv()) == ("hello", "x" * 500_000)
    assert httpx.get(sandbox.download_url("server.py")).text == sandbox.files.read("server.py")
