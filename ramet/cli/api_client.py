"""The REST API, for commands that outwait a restart of Ramet."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from ramet import keys
from ramet.config import Settings
from ramet.errors import RametError
from ramet.import_wire import UPLOADS_PATH
from ramet.progress import console
from ramet.remote import endpoint
from ramet.remote.api import error_of, http_options, no_answer

RETURN_WAIT_S = 300
RETRY_INTERVAL_S = 1
TIMEOUT_S = 300


class ApiClient:
    """All its calls are repeatable."""

    _header = "x-api-key"

    def __init__(self, settings: Settings) -> None:
        self.endpoint = endpoint.find(settings)
        self.url, self.key = self.endpoint.url, self._find_key(settings)
        self._http = httpx.Client(timeout=TIMEOUT_S, **http_options(self.url))
        self._has_answered = False

    def _find_key(self, settings: Settings) -> str:
        return self.endpoint.api_key(settings)

    def _persist(self, send: Callable[[], httpx.Response]) -> httpx.Response:
        """A Ramet that has answered before is given the time to restart."""
        deadline = None
        while True:
            try:
                response = send()
            except httpx.TransportError as cause:
                error: RametError = no_answer(self.url, cause)
            else:
                if response.is_success:
                    self._has_answered = True
                    return response
                error = error_of(response)
                if response.status_code not in (429, 502, 503, 504):
                    raise error
            if not self._has_answered or (deadline and time.monotonic() > deadline):
                raise error
            if deadline is None:
                deadline = time.monotonic() + RETURN_WAIT_S
                console.print(f"{error} Trying again for {RETURN_WAIT_S} s.")
            time.sleep(RETRY_INTERVAL_S)

    def call(self, method: str, path: str, **options: Any) -> httpx.Response:
        return self._persist(lambda: self._http.request(method, path, headers={self._header: self.key}, **options))

    def upload(self, key: str, path: Path) -> None:
        """Unless it is there already."""

        def send() -> httpx.Response:
            answer = self._http.get(f"{UPLOADS_PATH}/{key}", headers={self._header: self.key})
            if answer.is_error or answer.json()["present"]:
                return answer
            with path.open("rb") as content:
                return self._http.put(answer.json()["url"], content=content)

        self._persist(send)


class AdminClient(ApiClient):
    """For the operator's routes. Its first call is never repeated, so that one may be of any kind."""

    _header = keys.ADMIN_HEADER

    def _find_key(self, settings: Settings) -> str:
        return self.endpoint.admin_key(settings)
