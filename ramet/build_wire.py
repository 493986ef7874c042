"""The messages of the host agent's API for builds. All its routes are under BUILD_PREFIX.

PUT    /jobs/{id}                  Build -> 204, at once. Repeatable, and a repeat may take away `background`.
GET    /jobs/{id}?offset=N&wait=S  -> BuildStatus, after up to S seconds if there is no news. 404 if the agent forgot.
DELETE /jobs/{id}                  -> 204. Cancels it if it runs, and forgets it. Repeatable.
GET    /uploads/{team}/{key}       -> 204 if it is there, else 404
PUT    /uploads/{team}/{key}       a tar, gzipped or not, streamed -> 204
"""

from typing import Annotated, Literal

from pydantic import StringConstraints

from ramet.blame import Blame
from ramet.errors import RametError
from ramet.wire import AGENT_PREFIX, Identifier, LogLine, Message, Resources

BUILD_PREFIX = f"{AGENT_PREFIX}/builds"
ARCHIVE_SCHEME = "archive:"

UploadKey = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]{16,128}$")]


class BadImage(RametError):
    """It does not exist, is refused to us, is malformed, or is over a limit."""

    status = 400
    code = "bad_image"
    blame = Blame.WORKLOAD


class RegistryUnavailable(RametError):
    """The registry is down or has told us to slow down, and trying again for a while did not help."""

    status = 503
    code = "registry_unavailable"
    blame = Blame.PLATFORM


class RegistryRateLimited(RegistryUnavailable):
    code = "registry_rate_limited"


class BuildCancelled(RametError):
    status = 409
    code = "build_cancelled"
    blame = Blame.WORKLOAD


class Login(Message):
    username: str
    password: str


class Image(Message):
    team_id: str
    reference: str
    """As `docker pull` takes it, or ARCHIVE_SCHEME and the key of one of the team's uploads."""
    login: Login | None = None


class Step(Message):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: tuple[str, ...]
    force: bool = False
    files_hash: UploadKey | None = None


class Build(Message):
    team_id: str
    snapshot_id: Identifier
    """Of the template: a disk with no memory, which is in the blob store once the build is ready."""
    image: Image | None = None
    from_snapshot: Identifier | None = None
    steps: tuple[Step, ...] = ()
    start_command: str = ""
    ready_command: str = ""
    cpu_count: int
    memory_mb: int
    min_free_disk_mb: int | None = None
    force: bool = False
    background: bool = False
    """It gives way to sandboxes and other builds, and is not booted until its first use."""


class BuildFailure(Message):
    message: str
    step: str | None
    """`base`, `finalize`, or a step's number from 1."""
    error_code: str
    blame: Blame


class BuildStatus(Message):
    state: Literal["waiting", "building", "ready", "error"]
    logs: list[LogLine]
    """From the offset on. The state is final only in an answer that holds the last of them."""
    failure: BuildFailure | None = None
    resources: Resources | None = None
    pinned: str | None = None
    """The image's reference with its digest."""
