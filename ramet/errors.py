"""Errors that reach a user. Each has a stable code, an HTTP status and a sentence that names the cause."""

import errno
from typing import ClassVar


class RametError(Exception):
    """A failure with no more specific kind."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal"


class InvalidRequest(RametError):
    status = 400
    code = "invalid_request"


class Unsupported(RametError):
    """The request uses a part of E2B's API that Ramet does not implement."""

    status = 400
    code = "unsupported"

    @classmethod
    def feature(cls, name: str) -> "Unsupported":
        return cls(f"Ramet does not support {name}.")


class Unauthenticated(RametError):
    status = 401
    code = "unauthenticated"


class NotFound(RametError):
    status = 404
    code = "not_found"


class SandboxGone(NotFound):
    """The sandbox is not running: unknown, paused, killed or dead."""

    code = "sandbox_gone"


class Conflict(RametError):
    status = 409
    code = "conflict"


class StaleEpoch(Conflict):
    """The request was meant for another run of the sandbox than the one that the host holds."""

    code = "stale_epoch"


class IncompatibleHost(RametError):
    """A snapshot's memory cannot be restored on this host. Its disk can still be booted."""

    status = 400
    code = "incompatible_host"


class NoCapacity(RametError):
    status = 429
    code = "no_capacity"


class Busy(RametError):
    """Nothing was changed, and the same request may succeed shortly."""

    status = 503
    code = "busy"


class HostUnreachable(RametError):
    """The host agent did not answer, so whether it did what it was asked is not known."""

    status = 503
    code = "host_unreachable"


class GuestUnresponsive(RametError):
    status = 503
    # The SDK picks its exception by this exact code.
    code = "sandbox_snapshot_guest_agent_unresponsive"


class DiskFull(RametError):
    status = 507
    code = "disk_full"


class CorruptData(RametError):
    code = "corrupt_data"


class SetupError(RametError):
    """This machine or its configuration lacks something. The message says what, and how to mend it."""

    code = "setup"


def from_code(code: str, message: str) -> RametError:
    """Rebuild an error that crossed the wire."""
    kinds = [RametError]
    for kind in kinds:
        if kind.code == code:
            return kind(message)
        kinds.extend(kind.__subclasses__())
    return RametError(message)


def explain(error: BaseException) -> RametError:
    """Give any exception the kind that tells a user most about it."""
    if isinstance(error, RametError):
        return error
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull("The host's disk is full. Delete snapshots or paused sandboxes, or free space on the host.")
    if number == errno.ENOMEM or isinstance(error, MemoryError):
        return NoCapacity("The host has no memory left. Kill or pause some sandboxes.")
    if number in (errno.EMFILE, errno.ENFILE):
        return NoCapacity("The host has no file descriptors left. Raise the limit with `ulimit -n`.")
    return RametError(f"{type(error).__name__}: {error}")
