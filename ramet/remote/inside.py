"""A sandbox's commands and files, byte for byte. The SDK would decode output as text, and start a login shell."""

import base64
import json
import posixpath
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import httpx

from ramet.blame import Blame, End, blame_of
from ramet.errors import RametError, SandboxGone, from_code
from ramet.remote.api import Api, no_answer
from ramet.remote.paths import e2b_path
from ramet.traffic_wire import FRAME, Carries, frame
from ramet.wire import SANDBOX_ID_HEADER

Json = dict[str, Any]

ANY_DEPTH = 1000
KEEPALIVE_S = 50
TIMED_OUT = "deadline_exceeded"
_END_OF_STREAM = 0x02
_SIGNALS = {f"signal: {str(signal.strsignal(number)).lower()}": int(number) for number in signal.valid_signals()}


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Output:
    channel: str
    """stdout, stderr or pty."""
    data: bytes


@dataclass(frozen=True)
class Ended:
    status: int | None
    """As a shell gives it, so 128 and the number for a signal. None if it was killed at its timeout."""


def _error(message: str, status: int = RametError.status) -> RametError:
    blame, code = blame_of(message)
    return (
        from_code(code, message, status, blame) if code != "untagged" else from_code("", message, status, Blame.UNKNOWN)
    )


def check(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        message = str(json.loads(response.read())["message"])
    except (ValueError, KeyError, TypeError):
        message = f"{response.url.netloc.decode()} answered {response.status_code}, and not as Ramet would."
    raise _error(message, response.status_code)


def _messages(chunks: Iterable[bytes]) -> Iterator[tuple[int, Json]]:
    unread = bytearray()
    for chunk in chunks:
        unread += chunk
        while len(unread) >= FRAME.size and len(unread) >= (end := FRAME.size + FRAME.unpack_from(unread)[1]):
            yield unread[0], json.loads(unread[FRAME.size : end])
            del unread[:end]


def _event(event: Json) -> Started | Output | Ended | None:
    match event:
        case {"start": {"pid": pid}}:
            return Started(pid)
        case {"data": data}:
            [(channel, encoded)] = data.items()
            return Output(channel, base64.b64decode(encoded))
        case {"end": end}:
            return Ended(end["exitCode"] if end["exited"] else 128 + _SIGNALS.get(end["status"], 0))
    return None


class Inside:
    def __init__(self, api: Api, sandbox_id: str, access_token: str, user: str | None = None) -> None:
        self._http, self.url, self.sandbox_id = api.to_sandboxes, api.endpoint.sandbox_url, sandbox_id
        self.headers = {SANDBOX_ID_HEADER: sandbox_id, "x-access-token": access_token}
        self._as = {"username": user} if user else {}

    @classmethod
    def of(cls, api: Api, sandbox_id: str, user: str | None = None) -> Self:
        """It neither resumes the sandbox nor changes its timeout."""
        found = api.call("GET", e2b_path("sandboxes", sandbox_id))
        if found["state"] == "paused" and not found["lifecycle"]["autoResume"]:
            raise SandboxGone(f"Sandbox {sandbox_id} is paused. `ramet resume {sandbox_id}` resumes it.", End.PAUSED)
        return cls(api, sandbox_id, found.get("envdAccessToken", ""), user)

    @contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        options["headers"] = self.headers | options.get("headers", {})
        options["params"] = self._as | options.get("params", {})
        try:
            with self._http.stream(method, path, **options) as response:
                yield check(response)
        except httpx.TransportError as cause:
            raise no_answer(self.url, cause) from None

    def _call(self, method: str, body: Json) -> Any:
        with self._request("POST", method, json=body) as response:
            return json.loads(response.read())

    def run(
        self,
        argv: Sequence[str],
        *,
        envs: Mapping[str, str] | None = None,
        cwd: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        timeout_s: float = 0,
    ) -> Iterator[Started | Output | Ended]:
        """`terminal` is its columns and rows. The last that it yields is an `Ended`."""
        start: Json = {"process": {"cmd": argv[0], "args": argv[1:], "envs": dict(envs or {}), "cwd": cwd}}
        start |= {"stdin": stdin} | ({"pty": {"size": {"cols": terminal[0], "rows": terminal[1]}}} if terminal else {})
        headers = {"content-type": "application/connect+json", "keepalive-ping-interval": str(KEEPALIVE_S)}
        headers |= {"connect-timeout-ms": str(max(1, int(timeout_s * 1000)))} if timeout_s else {}
        content = frame(Carries.DATA, json.dumps(start).encode())
        with self._request("POST", "/process.Process/Start", headers=headers, content=content) as response:
            for flags, message in _messages(response.iter_bytes()):
                if not flags & _END_OF_STREAM:
                    yield from filter(None, [_event(message["event"])])
                    continue
                if (error := message.get("error")) and error["code"] != TIMED_OUT:
                    raise _error(error["message"])
                yield from [Ended(None)] if error else []
                return
        raise RametError("The command's output was cut off. It may still be running.")

    def send_input(self, pid: int, data: bytes, channel: str = "stdin") -> None:
        body = {"process": {"pid": pid}, "input": {channel: base64.b64encode(data).decode()}}
        self._call("/process.Process/SendInput", body)

    def close_input(self, pid: int) -> None:
        self._call("/process.Process/CloseStdin", {"process": {"pid": pid}})

    def resize(self, pid: int, columns: int, rows: int) -> None:
        self._call(
            "/process.Process/Update", {"process": {"pid": pid}, "pty": {"size": {"cols": columns, "rows": rows}}}
        )

    def signal(self, pid: int, number: int) -> None:
        self._call("/process.Process/SendSignal", {"process": {"pid": pid}, "signal": number})

    def stat(self, path: str) -> Json:
        entry: Json = self._call("/filesystem.Filesystem/Stat", {"path": path})["entry"]
        return entry

    def absolute(self, path: str) -> str:
        """A relative path starts where commands run. The protocol would start it at the home."""
        if path.startswith("/"):
            return path
        is_home = path == "~" or path.startswith("~/")
        return posixpath.join(self.stat("~" if is_home else "")["path"], path[1:].lstrip("/") if is_home else path)

    def listing(self, path: str, depth: int = ANY_DEPTH) -> list[Json]:
        """A directory comes before what is in it. No link is followed."""
        entries: list[Json] = self._call("/filesystem.Filesystem/ListDir", {"path": path, "depth": depth})["entries"]
        return entries

    def remove(self, path: str) -> None:
        self._call("/filesystem.Filesystem/Remove", {"path": path})

    def write(self, path: str, content: bytes | Iterable[bytes]) -> None:
        headers = {"content-type": "application/octet-stream"}
        with self._request("POST", "/files", params={"path": path}, headers=headers, content=content) as response:
            response.read()

    def read(self, path: str) -> Iterator[bytes]:
        with self._request("GET", "/files", params={"path": path}) as response:
            yield from response.iter_bytes()
