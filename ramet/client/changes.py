"""The files in which a sandbox differs from an earlier state, which is started in a VM of its own to be listed."""

import posixpath
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from ramet.client.session import Session, Which, id_of
from ramet.errors import InvalidRequest, NotFound, RametError, SandboxGone
from ramet.remote.inside import Inside, Json
from ramet.rollout_wire import Node

BASELINE_TIMEOUT_S = 600
REMEMBERED_LISTINGS = 8
_NOT_ON_DISK = ("/proc", "/sys", "/dev", "/run")

Listing = dict[str, tuple[object, ...]]


@dataclass(frozen=True)
class Change:
    path: str
    kind: Literal["added", "modified", "removed"]
    is_directory: bool


def _is_directory(entry: Json) -> bool:
    return bool(entry["permissions"].startswith("d"))


def _entries(inside: Inside, path: str) -> Iterator[Json]:
    if path != "/":
        yield from inside.listing(path)
        return
    for top in inside.listing("/", 1):
        if top["path"] not in _NOT_ON_DISK:
            yield from [top, *(inside.listing(top["path"]) if _is_directory(top) else ())]


def _signature(entry: Json) -> tuple[object, ...]:
    """A directory's own time and size say only that something in it came or went."""
    content = () if _is_directory(entry) else (entry["size"], entry["modifiedTime"], entry.get("symlinkTarget"))
    return (_is_directory(entry), entry["permissions"], entry["owner"], entry["group"], *content)


def _listing(inside: Inside, path: str) -> Listing:
    try:
        return {entry["path"]: _signature(entry) for entry in _entries(inside, path)}
    except RametError as error:
        if error.status != NotFound.status or isinstance(error, SandboxGone):
            raise
        return {}


class Differ:
    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.Lock()
        self._of_groups: dict[tuple[str, str], Listing] = {}

    def _created(self, template: str) -> AbstractContextManager[str]:
        body = {"templateID": template, "timeout": BASELINE_TIMEOUT_S, "allow_internet_access": False}
        return self._session.killing(self._session.api.call("POST", "/v2/sandboxes", body)["sandboxID"])

    def _listed(self, baseline: AbstractContextManager[str], path: str) -> Listing:
        with baseline as sandbox_id:
            return _listing(Inside.of(self._session.api, sandbox_id, "root"), path)

    def _at_its_start(self, node: Node, path: str) -> Listing:
        session = self._session
        if node.origin in ("create", "restore") and node.source:
            return self._listed(self._created(node.source), path)
        if not (node.parent_id and (group := session.node(node.parent_id)).origin == "group"):
            raise InvalidRequest(
                f"Nothing is kept of the moment at which sandbox {node.sandbox_id} was forked. Fork it from a group, "
                "or name a snapshot with since=."
            )
        with self._lock:  # Its siblings ask at the same time.
            if (key := (group.sandbox_id, path)) not in self._of_groups:
                fork = session.fork(group.sandbox_id, purpose="baseline", timeout_s=BASELINE_TIMEOUT_S)
                latest = [*self._of_groups.items(), (key, self._listed(session.killing(fork), path))]
                self._of_groups = dict(latest[-REMEMBERED_LISTINGS:])
            return self._of_groups[key]

    def changes(self, sandbox: Which, path: str, since: str | None) -> list[Change]:
        api, sandbox_id = self._session.api, id_of(sandbox)
        if not path.startswith("/"):  # For its own user, while the listing is made as root.
            path = Inside.of(api, sandbox_id).absolute(path)
        path = posixpath.normpath(path)
        now = _listing(Inside.of(api, sandbox_id, "root"), path)
        then = (
            self._listed(self._created(since), path) if since else self._at_its_start(self._session.node(sandbox), path)
        )
        return [
            Change(name, "removed" if name not in now else "modified" if name in then else "added", bool(kept[0]))
            for name, kept in sorted((then | now).items())
            if then.get(name) != now.get(name)
        ]
