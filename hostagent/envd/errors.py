"""Ramet's errors, as the statuses, codes and phrases from which E2B's SDKs pick their exceptions."""

import errno
import re
from typing import NamedTuple

from hostagent.guest.streams import NO_SUCH_USER, GuestError
from ramet import errors
from ramet.blame import Blame, with_tag


class DeadlineExceeded(errors.RametError):
    status = 504
    code = "deadline_exceeded"
    blame = Blame.WORKLOAD


class OutOfMemory(errors.RametError):
    code = "out_of_memory"
    blame = Blame.WORKLOAD


class WatchOverflow(errors.OverLimit):
    code = "watch_overflow"


class RangeNotSatisfiable(errors.InvalidRequest):
    def __init__(self, path: str, size: int) -> None:
        super().__init__(f"The range starts past the end of {path}, which has {size} bytes.")
        self.size = size


class ExpiredSignature(errors.Unauthenticated):
    @property
    def tagged(self) -> str:
        """Programs compare the whole body with E2B's."""
        return "signature is already expired"


class Verdict(NamedTuple):
    status: int
    code: str
    message: str
    headers: dict[str, str] | None = None


_INVALID = (400, "invalid_argument")
_BY_ERRNO = {
    errno.ENOENT: (404, "not_found"),
    errno.ESRCH: (404, "not_found"),
    errno.EEXIST: (409, "already_exists"),
    errno.EACCES: (403, "permission_denied"),
    errno.EPERM: (403, "permission_denied"),
    errno.EROFS: (403, "permission_denied"),
    errno.ENOSPC: (507, "internal"),
    errno.EDQUOT: (507, "internal"),
    errno.ENOSYS: (501, "unimplemented"),
    NO_SUCH_USER: (401, "unauthenticated"),
    **dict.fromkeys((errno.EISDIR, errno.ENOTDIR, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP), _INVALID),
    **dict.fromkeys((errno.E2BIG, errno.ENXIO, errno.ENOTEMPTY, errno.EXDEV, errno.ENOTTY), _INVALID),
}
# Not "unavailable", which the SDKs report as a sandbox that has timed out.
_TRY_AGAIN = (503, "aborted")
_BY_KIND: dict[type, tuple[int, str]] = {
    errors.InvalidRequest: _INVALID,
    errors.OverLimit: _INVALID,
    errors.Unauthenticated: (401, "unauthenticated"),
    errors.NotFound: (404, "not_found"),
    errors.NoCapacity: (429, "resource_exhausted"),
    errors.RateLimited: (429, "resource_exhausted"),
    errors.Unsupported: (501, "unimplemented"),
    errors.Busy: _TRY_AGAIN,
    errors.HostUnreachable: _TRY_AGAIN,
    errors.DiskFull: (507, "internal"),
    DeadlineExceeded: (504, "deadline_exceeded"),
    WatchOverflow: (500, "data_loss"),
}


def judge(raised: BaseException) -> Verdict:
    error = errors.explain(raised)
    if isinstance(error, errors.SandboxGone):
        # The SDK looks for "was not found". A 404 would be taken for a missing file or process. And with E2B, which
        # cuts the stream, the SDKs say "sandbox was killed or…". We say it for them, since a cut carries no blame.
        reason = re.sub("^it was killed", "the sandbox was killed", str(error))
        return Verdict(502, "unavailable", with_tag(f"The sandbox was not found: {reason}.", error.blame, error.code))
    if isinstance(error, RangeNotSatisfiable):
        return Verdict(416, "out_of_range", error.tagged, {"content-range": f"bytes */{error.size}"})
    if isinstance(error, GuestError):
        known = _BY_ERRNO.get(error.number)
    else:
        known = next((_BY_KIND[kind] for kind in type(error).__mro__ if kind in _BY_KIND), None)
    return Verdict(*(known or (500, "internal")), error.tagged)
