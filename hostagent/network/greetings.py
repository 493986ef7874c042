"""Reads from a client's first bytes which server it wants: TLS's server name, or HTTP's Host."""

import contextlib
import ssl
from typing import Protocol

import h11

MAX_GREETING_BYTES = 64 * 1024


class Greeting(Protocol):
    def feed(self, data: bytes) -> str | None:
        """The name, which is empty if the client gives none. None while more bytes are needed."""


class HttpGreeting:
    def __init__(self) -> None:
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_GREETING_BYTES)

    def feed(self, data: bytes) -> str | None:
        self._parser.receive_data(data)
        try:
            request = self._parser.next_event()
        except h11.RemoteProtocolError:
            return ""
        if not isinstance(request, h11.Request):
            return None
        return dict(request.headers).get(b"host", b"").decode("latin-1").partition(":")[0]


class TlsGreeting:
    """Lets OpenSSL begin a handshake, and ends it at the name. Nothing is decrypted, and nothing sent to the client."""

    def __init__(self) -> None:
        names: list[str] = []

        def note(_: object, name: str | None, __: object) -> int:
            names.append(name or "")
            return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = note
        self._names = names
        self._incoming = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, ssl.MemoryBIO(), server_side=True)

    def feed(self, data: bytes) -> str | None:
        self._incoming.write(data)
        with contextlib.suppress(ssl.SSLError):
            try:
                self._session.do_handshake()
            except ssl.SSLWantReadError:
                return None
        return self._names[0] if self._names else ""
