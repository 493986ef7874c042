"""Whose fault an error or a sandbox's end is. The codes are stable: docs/faults.md lists them."""

import re
from enum import StrEnum


class Blame(StrEnum):
    WORKLOAD = "workload"
    """The caller's request, or the code that runs in the sandbox."""
    PLATFORM = "platform"
    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> "Blame":
        """A later release may have more."""
        return cls.UNKNOWN


class End(StrEnum):
    """Why a sandbox is not running."""

    KILLED = "sandbox_killed"
    TIMED_OUT = "sandbox_timed_out"
    PAUSED = "sandbox_paused"
    SET_ASIDE = "sandbox_set_aside"
    """Paused by Ramet, for reasons of its own."""
    MOVING = "sandbox_moving"
    """Paused by Ramet, to go on elsewhere."""
    REWOUND = "sandbox_rewound"
    """Its run was lost, and it goes on from its last checkpoint."""
    ROLLED_BACK = "sandbox_rolled_back"
    """Its owner has given up its run, and it goes on from a snapshot."""
    EXPIRED = "sandbox_expired"
    OVER_QUOTA = "sandbox_over_quota"
    NOT_STARTED = "sandbox_not_started"
    VM_LOST = "sandbox_vm_lost"
    HOST_LOST = "sandbox_host_lost"
    GUEST_STOPPED = "sandbox_guest_stopped"
    UNKNOWN = "sandbox_gone"

    @classmethod
    def _missing_(cls, value: object) -> "End":
        """A later release may have more, in its messages and in the rows that it has written."""
        return cls.UNKNOWN

    @property
    def blame(self) -> Blame:
        if self in (End.MOVING, End.REWOUND, End.SET_ASIDE, End.NOT_STARTED, End.VM_LOST, End.HOST_LOST):
            return Blame.PLATFORM
        return Blame.UNKNOWN if self in (End.GUEST_STOPPED, End.UNKNOWN) else Blame.WORKLOAD


IN_TRANSIT = (End.MOVING, End.REWOUND, End.ROLLED_BACK)
"""A sandbox that is paused for one of these is running as far as its owner goes, and Ramet resumes it unasked."""

_TAG = rf" \[({'|'.join(Blame)}):([a-z_]+)\]"


def with_tag(message: str, blame: Blame, code: str) -> str:
    """The SDKs keep nothing of an error but its text, so the code goes at the end of that."""
    return f"{message} [{blame}:{code}]"


def without_tag(message: str) -> str:
    return re.sub(rf"{_TAG}\Z", "", message)


def blame_of(error: BaseException | str) -> tuple[Blame, str]:
    """The blame and the code in an exception from an SDK. One that Ramet did not word is unknown."""
    if hasattr(error, "exit_code"):  # Its text holds the command's stderr, where a workload could print any tag.
        return Blame.WORKLOAD, "command_failed"
    # Ours comes after any path or name that the message quotes, and an SDK may add advice after that.
    found = re.findall(_TAG, str(error))
    return (Blame(found[-1][0]), found[-1][1]) if found else (Blame.UNKNOWN, "untagged")
