"""Wildcard DNS for tests. Not every C library sends names under `localhost` to loopback."""

import socket
import subprocess
from pathlib import Path


def resolve_localhost(monkeypatch):
    """For this process."""
    real = socket.getaddrinfo

    def getaddrinfo(name, *rest, **options):
        text = name.decode() if isinstance(name, bytes) else name or ""
        return real("127.0.0.1" if text.endswith(".localhost") else name, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def preloaded(directory):
    """The variable that does the same for another process, and leaves it no other name to reach."""
    library = directory / "resolver.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c"), "-ldl"], check=True)
    return {"LD_PRELOAD": str(library)}
