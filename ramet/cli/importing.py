"""Hands images to the control plane's queue, and waits for the result of each. The queue holds all the state."""

import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from ramet.build_wire import ARCHIVE_SCHEME
from ramet.cli.api_client import ApiClient
from ramet.cli.image_list import Line
from ramet.errors import InvalidRequest, NotFound, OverLimit
from ramet.image_names import ImageName
from ramet.import_wire import IMPORTS_PATH, Entry, Import, Imported, Poll

BATCH = 200
ARCHIVES_AHEAD = 4
POLL_INTERVAL_S = 0.5
WATCHED_PER_REGISTRY = 50
"""Each registry's images are built in order, so news comes only from the first few."""

_ARCHIVES = ""
_RESULTS = TypeAdapter(list[Imported])


def _lane(line: Line) -> str:
    return line.source.registry if isinstance(line.source, ImageName) else _ARCHIVES


@dataclass(frozen=True)
class Result:
    line: Line
    imported: Imported

    @property
    def is_final(self) -> bool:
        return self.imported.status in ("ready", "error")


class Importer:
    def __init__(self, api: ApiClient, options: Import, show: Callable[[str], None]) -> None:
        """`options` has all but the entries. `show` is told what is going on."""
        self._api, self._options, self._show = api, options, show

    def _send(self, lines: list[Line], images: list[str], *, look_only: bool = False) -> list[Result]:
        entries = [Entry(image=image, name=line.name) for line, image in zip(lines, images, strict=True)]
        lanes = {_lane(line) for line in lines}
        logins = {registry: login for registry, login in self._options.logins.items() if registry in lanes}
        body = self._options.model_copy(update={"entries": entries, "logins": logins, "look_only": look_only})
        answers = _RESULTS.validate_json(self._api.call("POST", IMPORTS_PATH, json=body.model_dump()).content)
        return [Result(line, answer) for line, answer in zip(lines, answers, strict=True)]

    def submit(self, lines: list[Line]) -> list[Result]:
        """Images, or one archive."""
        if not isinstance(path := lines[0].source, Path):
            return self._send(lines, [line.text for line in lines])
        self._show(f"uploading {lines[0].text}")
        with path.open("rb") as archive:
            key = hashlib.file_digest(archive, "sha256").hexdigest()
        known = self._send(lines, [ARCHIVE_SCHEME + key], look_only=True)
        if known[0].imported.build_id:
            return known
        try:
            self._api.upload(key, path)
        except (OverLimit, InvalidRequest) as error:
            return [Result(lines[0], Imported(status="error", error=error.tagged))]
        return self._send(lines, [ARCHIVE_SCHEME + key])

    def poll(self, results: list[Result]) -> list[Result]:
        body = Poll(build_ids=[each.imported.build_id or "" for each in results])
        answer = self._api.call("POST", f"{IMPORTS_PATH}/status", json=body.model_dump())
        news = {each.build_id: each for each in _RESULTS.validate_json(answer.content)}
        gone = Imported(status="error", error=NotFound("Ramet no longer knows of its build.").tagged)
        return [
            Result(each.line, news.get(each.imported.build_id, gone).model_copy(update={"name": each.imported.name}))
            for each in results
        ]

    def run(self, lines: list[Line]) -> Iterator[Result]:
        """Yields each line's result as it becomes final."""
        images = [line for line in lines if _lane(line) != _ARCHIVES]
        # Archives go first, and a few at a time: the host keeps only so many uploads, and only for so long.
        batches = [[line] for line in lines if _lane(line) == _ARCHIVES]
        batches += [images[first : first + BATCH] for first in range(0, len(images), BATCH)]
        waiting, unsent = defaultdict[str, deque[Result]](deque), len(lines)
        for batch in batches:
            while len(waiting[_ARCHIVES]) >= ARCHIVES_AHEAD:
                yield from self._round(waiting.values(), unsent, len(lines))
            self._show(f"{len(lines) - unsent} of {len(lines)} queued")
            for result in self.submit(batch):
                if result.is_final:
                    yield result
                else:
                    waiting[_lane(result.line)].append(result)
            unsent -= len(batch)
        while any(waiting.values()):
            yield from self._round(waiting.values(), 0, len(lines))

    def _round(self, queues: Collection[deque[Result]], unsent: int, total: int) -> list[Result]:
        ended, notes = [], []
        for queue in filter(None, queues):
            results = self.poll([queue.popleft() for _ in range(min(len(queue), WATCHED_PER_REGISTRY))])
            queue.extendleft(each for each in reversed(results) if not each.is_final)
            ended += [each for each in results if each.is_final]
            notes += [f"building {each.line.text}" for each in results if each.imported.status == "building"]
            notes += [each.imported.held_up for each in results if each.imported.held_up][:1]
        self._show("; ".join([f"{total - unsent - sum(map(len, queues))} of {total} done", *notes]))
        if not ended:
            time.sleep(POLL_INTERVAL_S)
        return ended
