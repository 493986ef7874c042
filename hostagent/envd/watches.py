"""Watching directories: as a stream, or through a watcher that the client polls."""

import errno
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from hostagent.envd.call import Call, Json, Proto
from hostagent.envd.errors import WatchOverflow
from hostagent.envd.filesystem import At, describe
from hostagent.guest.messages import Change, ChangeDecoder, Watch
from hostagent.guest.streams import TOO_MANY_DIRECTORIES, TOO_MANY_WATCHERS, WATCH_OVERFLOW, GuestError
from ramet.errors import InvalidRequest, NotFound, OverLimit


class WatchDir(At):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False


class Named(Proto):
    watcher_id: str


def _watch(call: Call, request: WatchDir) -> Watch:
    return Watch(
        user=call.user,
        path=call.path(request.path),
        recursive=request.recursive,
        with_entries=request.include_entry,
        even_if_remote=request.allow_network_mounts,
        max_watchers=call.limits.max_watchers,
        max_directories=call.limits.max_watched_directories,
        max_queued_bytes=call.limits.watch_queue_kb << 10,
    )


@contextmanager
def _explaining(call: Call) -> Iterator[None]:
    try:
        yield
    except GuestError as error:
        limits, path = call.limits, error.subject
        explained = {
            errno.ESRCH: NotFound("There is no such watcher. It was stopped, or the sandbox has rebooted."),
            errno.EREMOTE: InvalidRequest(
                f"{path} is on a network mount, where changes may go unseen. Pass allow_network_mounts to watch it."
            ),
            WATCH_OVERFLOW: WatchOverflow(
                f"Changes in {path} came faster than they were read, and some were lost. The watch has ended. "
                f"Read more often, or raise RAMET_WATCH_QUEUE_KB from {limits.watch_queue_kb}."
            ),
            TOO_MANY_WATCHERS: OverLimit(
                f"The sandbox has {limits.max_watchers} watches already (RAMET_MAX_WATCHERS). Stop some."
            ),
            TOO_MANY_DIRECTORIES: OverLimit(
                f"{path} has over {limits.max_watched_directories} directories to watch "
                "(RAMET_MAX_WATCHED_DIRECTORIES)."
            ),
        }
        raise explained.get(error.number, error) from None


def _event(change: Change) -> Json:
    event: Json = {"name": change.name, "type": f"EVENT_TYPE_{change.kind.name}"}
    return event | ({"entry": describe(change.entry)} if change.entry else {})


async def watch_directory(call: Call) -> AsyncGenerator[Json]:
    request, decoder = await call.only_message(WatchDir), ChangeDecoder()
    with _explaining(call), call.guest.watch(_watch(call, request)) as stream:
        await stream.info()
        yield {"start": {}}
        async for data in call.listen(stream, until_deadline=True):
            if data is None:
                yield {"keepalive": {}}
                continue
            for change in decoder.feed(data[1]):
                yield {"filesystem": _event(change)}


async def create_watcher(call: Call) -> Json:
    request, name = await call.message(WatchDir), secrets.token_hex(8)
    with _explaining(call):
        await call.guest.add_watcher(name, _watch(call, request))
    return {"watcherId": name}


async def get_events(call: Call) -> Json:
    request = await call.message(Named)
    with _explaining(call):
        changes = await call.guest.take_changes(request.watcher_id, call.limits.max_listing_mb << 20)
    return {"events": [_event(change) for change in changes]}


async def remove_watcher(call: Call) -> Json:
    request = await call.message(Named)
    with _explaining(call):
        await call.guest.remove_watcher(request.watcher_id)
    return {}
