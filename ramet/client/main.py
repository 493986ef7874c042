"""The client's entry point."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from e2b import Sandbox

from ramet.audit_wire import Event
from ramet.client.changes import Change, Differ
from ramet.client.grading import Files, Grade, run_grader
from ramet.client.groups import Group, Outcome
from ramet.client.runs import Run
from ramet.client.session import Session, Which, id_of
from ramet.config import load_settings
from ramet.errors import InvalidRequest
from ramet.remote import endpoint, trail
from ramet.remote.api import Api
from ramet.remote.paths import path_of
from ramet.rollout_wire import Closing, Node

T = TypeVar("T")


class Ramet:
    """Safe to share between threads. Its own calls raise `RametError`, and those of a `Sandbox` the SDK's errors."""

    def __init__(self, api_url: str | None = None, api_key: str | None = None) -> None:
        """By default it reaches the Ramet that the `ramet` command would."""
        settings = load_settings()
        found = endpoint.at(api_url, None, "", "api_key=") if api_url else endpoint.find(settings)
        self._session = Session(Api(found, api_key or found.api_key(settings)))
        self._api, self._differ = self._session.api, Differ(self._session)

    def create(self, template: str | None = None, **options: Any) -> Sandbox:
        """`Sandbox.create`, at this Ramet."""
        return Sandbox.create(template, **{**self._session.sdk_options, **options})

    def connect(self, sandbox_id: str, timeout: int | None = None) -> Sandbox:
        """`Sandbox.connect`, at this Ramet."""
        return Sandbox.connect(sandbox_id, timeout=timeout, **self._session.sdk_options)

    def group(self, parent: Which) -> Group:
        """Hold the present state of a running or paused sandbox, to fork from."""
        return Group(self._session, parent)

    def rollouts(
        self,
        parent: Which,
        rollout: Callable[[Sandbox, int], T],
        count: int,
        *,
        concurrency: int = 16,
        timeout: int = 3600,
    ) -> list[Outcome[T]]:
        """`Group.map`, on a group of its own."""
        with self.group(parent) as group:
            return group.map(rollout, count, concurrency=concurrency, timeout=timeout)

    def grade(
        self,
        rollout: Which,
        command: str,
        *,
        files: Files | None = None,
        score: Callable[[Grade], float] | None = None,
        envs: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float = 600,
        network: bool = False,
    ) -> Grade:
        """Boot the rollout's disk in a fresh VM, add `files`, run `command`, and attach the reward to the rollout.

        The reward is 1 if the command succeeds and else 0, unless `score` makes another of that grade.
        """
        if timeout <= 0:
            raise InvalidRequest("timeout must be more than 0.")
        options: dict[str, Any] = {"cwd": cwd, "user": user, "timeout": timeout, "network": network}
        grade = run_grader(self._session, rollout, command, files=files or {}, envs=envs or {}, **options)
        grade = replace(grade, reward=float(score(grade))) if score else grade
        self.mark(rollout, reward=grade.reward)
        return grade

    def mark(
        self, sandbox: Which, *, reward: float | None = None, labels: Mapping[str, str | None] | None = None
    ) -> Node:
        """Attach a reward or labels, also after the sandbox has ended. A label of None is removed."""
        if reward is not None and not math.isfinite(reward):
            raise InvalidRequest(f"A reward must be a finite number, and this one is {reward}.")
        body = {"labels": dict(labels or {})} | ({} if reward is None else {"reward": float(reward)})
        return Node.model_validate(self._api.call("PATCH", path_of("sandboxes", id_of(sandbox)), body))

    def rollback(self, sandbox: Which, snapshot: str) -> None:
        """Take its files, memory and processes back to a snapshot. It keeps its id, and its object goes on working."""
        self._api.call("POST", path_of("sandboxes", id_of(sandbox), "rollback"), {"snapshot": snapshot})

    def changes(self, sandbox: Which, path: str = "", *, since: str | None = None) -> list[Change]:
        """The files under `path` that differ from its group, from what it was created from, or from a snapshot.

        By default `path` is the directory in which its commands run, and a relative one starts there.
        """
        return self._differ.changes(sandbox, path, since)

    def lineage(self, sandbox: Which) -> list[Node]:
        """Its ancestors, the earliest first, and last the sandbox itself."""
        line = self._api.call("GET", path_of("sandboxes", id_of(sandbox), "lineage"))
        return [Node.model_validate(each) for each in line]

    def children(self, sandbox: Which) -> list[Node]:
        return list(self._session.nodes(parent=id_of(sandbox)))

    def run(
        self,
        name: str,
        *,
        lease_s: int | None = 60,
        on_expiry: Closing = "pause",
        max_sandboxes: int | None = None,
        max_memory_mb: int | None = None,
        max_cpu_count: int | None = None,
    ) -> Run:
        """Open a run, or open it again. A limit that is not given stays as it was."""
        limits = {"max_sandboxes": max_sandboxes, "max_memory_mb": max_memory_mb, "max_cpu_count": max_cpu_count}
        given = {name: most for name, most in limits.items() if most is not None}
        return Run(self._session, name, {"lease_s": lease_s, "on_expiry": on_expiry, **given})

    def events(
        self,
        *,
        sandbox: Which | None = None,
        root: Which | None = None,
        run: str | None = None,
        kinds: Sequence[str] = (),
        since: datetime | None = None,
        follow: bool = False,
    ) -> Iterator[Event]:
        """The audit trail, the oldest first. With `follow` it never ends."""
        names = {"sandbox": sandbox and id_of(sandbox), "root": root and id_of(root), "run": run}
        more = {"kind": ",".join(kinds) or None, "since": since and since.astimezone().isoformat()}
        return trail.read(self._api, names | more, follow=follow)

    def close(self) -> None:
        self._api.close()
