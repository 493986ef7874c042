"""A named run, whose lease this process holds."""

import logging
import threading
from typing import Any, Self

from e2b import Sandbox

from ramet.client.session import Session
from ramet.errors import Conflict, NotFound, RametError
from ramet.remote.paths import path_of
from ramet.rollout_wire import RUN_KEY, Checkpoint, Closing, Node, RunView

log = logging.getLogger("ramet")

RENEWALS_PER_LEASE = 4


class Run:
    """A thread renews its lease. Leaving it does at once what the lease's end would."""

    def __init__(self, session: Session, name: str, options: dict[str, object]) -> None:
        self._session, self.name, self._closed = session, name, threading.Event()
        opened = RunView.model_validate(self._call("PUT", body=options))
        self._on_expiry = opened.on_expiry
        if opened.lease_s:
            threading.Thread(target=self._renew, args=[opened.lease_s / RENEWALS_PER_LEASE], daemon=True).start()

    def _call(self, method: str, *path: str, body: object = None, slow: bool = False) -> Any:
        return self._session.api.call(method, path_of("runs", self.name, *path), body, slow=slow)

    def _renew(self, interval_s: float) -> None:
        while not self._closed.wait(interval_s):
            try:
                self._call("POST", "renew")
            except RametError as error:
                if not self._closed.is_set():
                    log.warning("The lease of the run %s was not renewed: %s", self.name, error)
                if isinstance(error, Conflict | NotFound):
                    return

    @property
    def metadata(self) -> dict[str, str]:
        """With which any harness's sandboxes join it."""
        return {RUN_KEY: self.name}

    def create(self, template: str | None = None, **options: Any) -> Sandbox:
        """`Sandbox.create`, in this run. Its forks are in the run too."""
        metadata = (options.pop("metadata", None) or {}) | self.metadata
        return Sandbox.create(template, metadata=metadata, **{**self._session.sdk_options, **options})

    def view(self) -> RunView:
        """Its state, limits and usage."""
        return RunView.model_validate(self._call("GET"))

    def sandboxes(self) -> list[Node]:
        """All on record, the oldest first."""
        return list(self._session.nodes(run=self.name))

    def checkpoint(self, name: str) -> Checkpoint:
        """Snapshot every rollout in flight. They run on. A member that could not be captured has an `error`."""
        return Checkpoint.model_validate(self._call("POST", "checkpoints", name, slow=True))

    def checkpoints(self) -> list[Checkpoint]:
        return [Checkpoint.model_validate(each) for each in self._call("GET", "checkpoints")]

    def restore(self, name: str) -> Checkpoint:
        """Leave each member paused as it was then. Connect to its `restored_as` to go on."""
        return Checkpoint.model_validate(self._call("POST", "checkpoints", name, "restore", slow=True))

    def delete_checkpoint(self, name: str) -> None:
        self._call("DELETE", "checkpoints", name, slow=True)

    def close(self, action: Closing | None = None) -> RunView:
        """Pause or kill its sandboxes, and take no new ones. Its checkpoints stay."""
        self._closed.set()
        return RunView.model_validate(
            self._call("POST", "close", body={"action": action or self._on_expiry}, slow=True)
        )

    def kill(self) -> RunView:
        return self.close("kill")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._closed.is_set():
            self.close()
