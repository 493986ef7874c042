"""A kernel's end of its socket to the server, and results in the shape that the SDKs read."""

import base64
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

CHART, DATA = "application/vnd.ramet.chart+json", "application/vnd.ramet.data+json"
_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
    CHART: "chart",
    DATA: "data",
}


def _plain(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lock, self._pid = threading.Lock(), os.getpid()

    @property
    def is_sending(self) -> bool:
        return self._lock.locked()

    def requests(self) -> Iterator[dict[str, Any]]:
        self.send("ready")
        return map(json.loads, self._socket.makefile("rb"))

    def send(self, kind: str, **fields: object) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # The code may have put anything there.
                stream.flush()
        if os.getpid() != self._pid:
            if kind == "done":
                os._exit(0)  # The code forked, and this copy must not go on to take requests.
            return
        # JSON has no NaN, and the JavaScript SDK would fail on one.
        line = json.dumps({"type": kind, **fields}, default=_plain, skipkeys=True)
        if "NaN" in line or "Infinity" in line:
            line = json.dumps(json.loads(line, parse_constant=lambda _: None))
        with self._lock:
            self._socket.sendall(line.encode() + b"\n")

    def result(self, bundle: dict[str, Any], *, is_main: bool) -> None:
        fields = {_FIELDS[kind]: value for kind, value in bundle.items() if kind in _FIELDS}
        extra = {kind: value for kind, value in bundle.items() if kind not in _FIELDS}
        self.send("result", is_main_result=is_main, extra=extra or None, **fields)
