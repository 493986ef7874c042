"""The parts of the benchmark that `--only` chooses among."""

from enum import StrEnum


class Group(StrEnum):
    CREATE = "create"
    BOOT = "boot"
    PAUSE = "pause"
    FORK = "fork"
    MEMORY = "memory"
    STOP = "stop"
    SNAPSHOT = "snapshot"
    EMPTY_POOL = "empty-pool"
