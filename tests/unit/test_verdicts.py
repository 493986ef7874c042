import errno

import pytest

from hostagent.envd.errors import judge
from hostagent.guest.streams import GuestError
from ramet.blame import End, blame_of
from ramet.errors import Busy, HostUnreachable, SandboxGone


@pytest.mark.parametrize(
    ("error", "blame", "looks_missing"),
    [
        (GuestError.about("/file", errno.ENOSPC), "workload", False),
        (GuestError.about("/file", errno.EIO), "unknown", False),
        (OSError(errno.ENOSPC, "the host's disk"), "platform", False),
        (KeyError("a bug"), "platform", False),
        (Busy("It is restarting."), "platform", False),
        (HostUnreachable("It does not answer."), "platform", False),
        (SandboxGone("its VM was killed", End.VM_LOST), "platform", True),
    ],
)
def test_an_error_carries_its_blame_and_only_a_missing_sandbox_looks_like_one(error, blame, looks_missing):
    verdict = judge(error)
    signs = {verdict.status == 502, verdict.code == "unavailable", "was not found" in verdict.message}
    assert (blame_of(verdict.message)[0], signs) == (blame, {looks_missing})
