"""A group of rollouts that all start from the same moment of one sandbox."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Self, TypeVar, cast

from e2b import Sandbox

from ramet.blame import Blame, blame_of
from ramet.client.session import Session, Which, id_of
from ramet.errors import Conflict, InvalidRequest, RametError
from ramet.remote.paths import path_of

T = TypeVar("T")

KILLS_AT_ONCE = 16


@dataclass(frozen=True)
class Outcome(Generic[T]):
    index: int
    sandbox_id: str | None
    """None if its fork failed."""
    value: T | None = None
    error: Exception | None = None

    @property
    def blame(self) -> Blame | None:
        """Whose fault the error is. A trainer should retry the platform's, and not score it."""
        if self.error is None:
            return None
        return self.error.blame if isinstance(self.error, RametError) else blame_of(self.error)[0]

    def unwrap(self) -> T:
        """The value, or else it raises the error."""
        if self.error:
            raise self.error
        return cast(T, self.value)


class Group:
    """Leaving it kills all that was forked from it. Its parent is free to change or end meanwhile."""

    def __init__(self, session: Session, parent: Which) -> None:
        self._session = session
        self.id: str = session.api.call("POST", path_of("sandboxes", id_of(parent), "groups"), slow=True)["sandbox_id"]

    def fork(self, timeout: int = 3600) -> Sandbox:
        """One child, which lives until it is killed, the group is closed, or `timeout` seconds have passed."""
        child = self._session.fork(self.id, timeout_s=timeout)
        try:
            return self._connect(child)
        except BaseException:
            self._session.kill(child)
            raise

    def _connect(self, sandbox_id: str) -> Sandbox:
        # A connect never shortens a life, so this leaves its timeout as it is.
        return Sandbox.connect(sandbox_id, timeout=1, **self._session.sdk_options)

    def map(
        self, rollout: Callable[[Sandbox, int], T], count: int, *, concurrency: int = 16, timeout: int = 3600
    ) -> list[Outcome[T]]:
        """Call `rollout` with each of `count` children and its index, on threads. The outcomes are in that order.

        A child is forked when its turn comes and killed when the call returns, so `concurrency` is the most that exist.
        """
        if count < 0 or concurrency < 1:
            raise InvalidRequest("count must be 0 or more, and concurrency 1 or more.")
        alive, given_up = set[str](), threading.Event()

        def one(index: int) -> Outcome[T]:
            child = None
            try:
                alive.add(child := self._session.fork(self.id, timeout_s=timeout))
                if given_up.is_set():
                    raise Conflict("The group was given up.")
                return Outcome(index, child, rollout(self._connect(child), index))
            except Exception as error:
                return Outcome(index, child, error=error)
            finally:
                if child:
                    with suppress(RametError):  # `close` tries again. The result must not be lost over it.
                        self._session.kill(child)
                    alive.discard(child)

        with ThreadPoolExecutor(concurrency, "rollout") as threads:
            try:
                return list(threads.map(one, range(count)))
            except BaseException:  # Ctrl-C, most likely. The kills end whatever the threads wait for.
                given_up.set()
                threads.shutdown(wait=False, cancel_futures=True)
                self._kill_all(list(alive.copy()))
                raise

    def _kill_all(self, sandbox_ids: list[str]) -> None:
        with ThreadPoolExecutor(KILLS_AT_ONCE) as threads:
            for kill in [threads.submit(self._session.kill, each) for each in sandbox_ids]:
                kill.result()

    def close(self) -> None:
        """It asks Ramet which children there are, and so also finds one whose fork got no answer. Repeatable."""
        self._session.kill(self.id)
        left = (self._session.nodes(parent=self.id, state=state) for state in ("running", "paused"))
        self._kill_all([node.sandbox_id for nodes in left for node in nodes])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
