"""One request to an ASGI application, with both bodies held whole.

httpx's ASGITransport does the same, at several times the cost, and every create and every poll of a host pays it.
"""

import asyncio
from collections.abc import Iterable
from urllib.parse import quote

from starlette.types import ASGIApp, Message


async def call_app(
    app: ASGIApp, method: str, target: str, headers: Iterable[tuple[bytes, bytes]], body: bytes
) -> tuple[int, bytes]:
    """Returns the answer's status and body."""
    path, _, query = target.partition("?")
    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "path": path,
        "raw_path": quote(path).encode(),
        "query_string": quote(query, safe="=&").encode(),
        "headers": [*headers, (b"content-length", b"%d" % len(body))],
    }
    unread, answered = [{"type": "http.request", "body": body}], asyncio.Event()
    status, parts = 0, list[bytes]()

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await answered.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal status
        if message["type"] == "http.response.start":
            status = message["status"]
        else:
            parts.append(message.get("body", b""))
            if not message.get("more_body"):
                answered.set()

    await app(scope, receive, send)
    assert answered.is_set()
    return status, b"".join(parts)
