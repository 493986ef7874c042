"""Ramet's errors, as the statuses, codes and phrases from which E2B's SDKs pick their exceptions."""

import errno
from typing import NamedTuple

from hostagent.guest.streams import NO_SUCH_USER, GuestError
from ramet import errors


class DeadlineExceeded(errors.RametError):
    code = "deadline_exceeded"


class Verdict(NamedTuple):
    status: int
    code: str
    message: str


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
    **dict.fromkeys((errno.E2BIG, errno.ENXIO, errno.ENOTEMPTY, errno.EXDEV), _INVALID),
}
_BY_KIND: dict[type[errors.RametError], tuple[int, str]] = {
    errors.InvalidRequest: _INVALID,
    errors.Unauthenticated: (401, "unauthenticated"),
    errors.NotFound: (404, "not_found"),
    errors.NoCapacity: (429, "resource_exhausted"),
    errors.Unsupported: (501, "unimplemented"),
    DeadlineExceeded: (504, "deadline_exceeded"),
    errors.DiskFull: (507, "internal"),
}


def judge(raised: BaseException) -> Verdict:
    error = errors.explain(raised)
    if isinstance(error, errors.SandboxGone):
        # The SDK looks for "was not found". A 404 would be taken for a missing file or process.
        return Verdict(502, "unavailable", f"The sandbox was not found: {error}.")
    known = _BY_ERRNO.get(error.number) if isinstance(error, GuestError) else _BY_KIND.get(type(error))
    return Verdict(*(known or (500, "internal")), str(error))
