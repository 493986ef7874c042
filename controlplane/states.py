"""The sandbox state machine. Every change is a compare-and-set of a state and an epoch; see `db.sandboxes.move`.

starting ──> running <──> pausing ──> paused <──> resuming ──> running          any of them ──> ended
"""

from enum import StrEnum


class State(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    PAUSING = "pausing"
    PAUSED = "paused"
    RESUMING = "resuming"
    ENDED = "ended"


NEXT: dict[State, frozenset[State]] = {
    State.STARTING: frozenset({State.RUNNING, State.ENDED}),
    State.RUNNING: frozenset({State.PAUSING, State.ENDED}),
    State.PAUSING: frozenset({State.PAUSED, State.RUNNING, State.ENDED}),
    State.PAUSED: frozenset({State.RESUMING, State.ENDED}),
    State.RESUMING: frozenset({State.RUNNING, State.PAUSED, State.ENDED}),
    State.ENDED: frozenset(),
}

UNDER_WAY = frozenset({State.STARTING, State.PAUSING, State.RESUMING})
"""Some request is working on a sandbox in these states. If none is, the reconciler finishes or undoes its work."""

SHOWN_AS = {State.RUNNING: "running", State.PAUSING: "running", State.PAUSED: "paused", State.RESUMING: "paused"}
"""E2B knows two states. A sandbox in none of these is not shown at all."""
