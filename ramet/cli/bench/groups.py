"""The parts of the benchmark that `--only` chooses among."""

from enum import StrEnum


class Group(StrEnum):
    CREATE = "create"
    BOOT = "boot"
    PAUSE = "pause"
    FORK = "fork"
    STOCK_FORK = "stock-fork"
    STOP = "stop"
    SNAPSHOT = "snapshot"
    DEPTH = "depth"
    COMMAND = "command"
    FILES = "files"
    GROWTH = "growth"
    MEMORY = "memory"
    BALLOON = "balloon"
    EMPTY_POOL = "empty-pool"
    TRAINING = "training"
    COLD_START = "cold-start"
    RECORDS = "records"
    PLACEMENTS = "placements"


OF_A_CLUSTER = frozenset({Group.COLD_START, Group.RECORDS, Group.PLACEMENTS})
OF_ONE_HOST = frozenset(Group) - OF_A_CLUSTER
_FROM_INSIDE = {Group.BOOT, Group.STOCK_FORK, Group.SNAPSHOT, Group.MEMORY, Group.BALLOON, Group.EMPTY_POOL}
OF_ANY_SERVICE = OF_ONE_HOST - _FROM_INSIDE
"""They need nothing but the SDK."""
