"""The overlaybd daemon's HTTP API, whose one call seals the upper layer of a live device. Every call blocks."""

import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import quote

from ramet.errors import SetupError

_HOST = "127.0.0.1"
_TIMEOUT_S = 60


class Daemon:
    def __init__(self, port: int) -> None:
        self._port = port

    def require(self) -> None:
        """With no daemon, the kernel would wait for one without end, and nothing can interrupt that."""
        try:
            socket.create_connection((_HOST, self._port), _TIMEOUT_S).close()
        except OSError as error:
            raise SetupError(
                f"overlaybd does not answer on {_HOST} port {self._port}: {error.strerror or error}. Run "
                "`systemctl start overlaybd-tcmu`, and check serviceConfig in /etc/overlaybd/overlaybd.json."
            ) from None

    def _post(self, device: str, config: str, timeout_s: float | None) -> int:
        with closing(HTTPConnection(_HOST, self._port, timeout=timeout_s)) as connection:
            # Both values go every time: the daemon takes a missing one from the request before.
            connection.request("POST", f"/snapshot?dev_id={device}&config={quote(config)}")
            response = connection.getresponse()
            response.read()
            return response.status

    def seal(self, device: str, next_config: Path) -> int | None:
        """The HTTP status, or None if the daemon is gone. There is no timeout, as it would leave the outcome open."""
        try:
            return self._post(device, str(next_config), None)
        except (OSError, HTTPException):
            return None

    def settle(self) -> None:
        """Wait out a seal that a dead agent asked for. The daemon has one thread, so any answer comes after it."""
        with suppress(ConnectionError):  # A daemon that is down is sealing nothing.
            self._post("none", "none", _TIMEOUT_S)
