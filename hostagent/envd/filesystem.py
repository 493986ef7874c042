"""The filesystem.Filesystem service, but for its watches."""

import errno
import posixpath
import stat
from datetime import UTC, datetime

from pydantic import Field

from hostagent.envd.call import Call, Json, Proto
from hostagent.guest.messages import Entry
from hostagent.guest.streams import GuestError
from ramet.errors import NotFound

_LAST_SECOND = 253402300799  # The end of 9999, and of protobuf's timestamps.


class At(Proto):
    path: str = ""


class Remove(Proto):
    # An empty path means the home directory, which nobody who passes one by mistake wants removed.
    path: str = Field(min_length=1)


class ListDir(At):
    depth: int = Field(default=0, ge=0, lt=1 << 32)


class Move(Proto):
    source: str = Field(min_length=1)
    destination: str = Field(min_length=1)


def tidy(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def describe(entry: Entry) -> Json:
    path, is_link = tidy(entry.path), stat.S_ISLNK(entry.mode & 0xFFFF)
    seconds = entry.modified_s if entry.modified_s <= _LAST_SECOND else 0
    described: Json = {
        "name": posixpath.basename(path) or "/",
        "path": path,
        "size": str(entry.size & ((1 << 63) - 1)),
        "mode": (entry.followed_mode or entry.mode) & 0o777,
        "permissions": stat.filemode(entry.mode & 0xFFFF),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{entry.modified_ns % 10**9:09}Z",
    }
    if entry.followed_mode:
        described["type"] = "FILE_TYPE_DIRECTORY" if stat.S_ISDIR(entry.followed_mode & 0xFFFF) else "FILE_TYPE_FILE"
    else:
        described["type"] = "FILE_TYPE_SYMLINK"  # With no type the SDK would leave a dangling link out of listings.
    if entry.metadata:
        described["metadata"] = entry.metadata
    return described | ({"isSymlink": True, "symlinkTarget": entry.target} if is_link else {})


async def stat_path(call: Call) -> Json:
    request = await call.message(At)
    try:
        return {"entry": describe(await call.guest.stat(call.user, call.path(request.path)))}
    except GuestError as error:
        # What would be under a file does not exist, and `exists` should say so.
        raise (NotFound(str(error)) if error.number == errno.ENOTDIR else error) from None


async def list_directory(call: Call) -> Json:
    request = await call.message(ListDir)
    max_bytes = call.limits.max_listing_mb << 20
    entries = await call.guest.list_directory(call.user, call.path(request.path), request.depth or 1, max_bytes)
    return {"entries": [describe(entry) for entry in entries]}


async def make_directory(call: Call) -> Json:
    request = await call.message(At)
    with call.noted("make_directory", path=request.path):
        return {"entry": describe(await call.guest.make_directory(call.user, call.path(request.path)))}


async def move(call: Call) -> Json:
    request = await call.message(Move)
    with call.noted("move", path=request.source, destination=request.destination):
        entry = await call.guest.move(call.user, call.path(request.source), call.path(request.destination))
    return {"entry": describe(entry)}


async def remove(call: Call) -> Json:
    request = await call.message(Remove)
    with call.noted("remove", path=request.path):
        await call.guest.remove(call.user, call.path(request.path))
    return {}
