"""Reading and following the audit trail."""

from collections.abc import Iterator, Mapping

from ramet.audit_wire import EVENTS_PATH, Event, Events
from ramet.remote.api import PAGE, Api

FOLLOW_WAIT_S = 20


def read(api: Api, wanted: Mapping[str, object], *, follow: bool = False, last: int | None = None) -> Iterator[Event]:
    """The oldest first. With `last`, it begins with that many of the latest."""

    def page(**more: object) -> Events:
        return Events.model_validate(api.send("GET", EVENTS_PATH, slow=False, **wanted, **more).json())

    cursor: int | None = None
    if last is not None:
        latest, has_more = list[Event](), True
        while has_more and len(latest) < max(last, 1):
            found = page(order="desc", cursor=cursor, limit=min(PAGE, max(last, 1) - len(latest)))
            latest, cursor, has_more = latest + found.events, found.cursor, found.has_more
        yield from reversed(latest[:last])
        if not follow:
            return
        cursor = latest[0].id if latest else 0
    while True:
        found = page(cursor=cursor, limit=PAGE, wait_s=FOLLOW_WAIT_S if follow else 0)
        yield from found.events
        if not (follow or found.has_more):
            return
        cursor = found.cursor
