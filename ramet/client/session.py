"""The calls that the client's parts share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from e2b import Sandbox
from e2b.connection_config import ApiParams

from ramet import home
from ramet.errors import NotFound
from ramet.remote.api import Api, error_from
from ramet.remote.paths import e2b_path, path_of
from ramet.rollout_wire import Forked, Node

Which = Sandbox | str
"""A sandbox, or its id."""


def id_of(sandbox: Which) -> str:
    return sandbox if isinstance(sandbox, str) else sandbox.sandbox_id


class Session:
    def __init__(self, api: Api) -> None:
        self.api, (url, sandbox_url) = api, (api.endpoint.url, api.endpoint.sandbox_url)
        # Every address is given, since the SDK's own are E2B's.
        self.sdk_options = ApiParams(
            api_url=url, sandbox_url=sandbox_url, domain=home.domain_of(url), api_key=api.key, debug=False
        )

    def node(self, sandbox: Which) -> Node:
        return Node.model_validate(self.api.call("GET", path_of("sandboxes", id_of(sandbox))))

    def nodes(self, **wanted: Any) -> Iterator[Node]:
        return map(Node.model_validate, self.api.pages(path_of("sandboxes"), order="asc", **wanted))

    def fork(self, parent: Which, **body: object) -> str:
        [answer] = self.api.call("POST", path_of("sandboxes", id_of(parent), "forks"), body)
        if (forked := Forked.model_validate(answer)).error:
            raise error_from(forked.error)
        return forked.sandbox_id or ""

    def kill(self, sandbox: Which) -> None:
        with suppress(NotFound):
            self.api.call("DELETE", e2b_path("sandboxes", id_of(sandbox)))

    @contextmanager
    def killing(self, sandbox_id: str) -> Iterator[str]:
        try:
            yield sandbox_id
        finally:
            self.kill(sandbox_id)
