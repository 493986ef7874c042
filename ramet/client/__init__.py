"""What trainers need and E2B's SDK has no call for. Its sandboxes are the SDK's own. See docs/rollouts.md."""

from ramet.audit_wire import Event
from ramet.client.changes import Change
from ramet.client.grading import Grade
from ramet.client.groups import Group, Outcome
from ramet.client.main import Ramet
from ramet.client.runs import Run
from ramet.errors import RametError
from ramet.rollout_wire import Checkpoint, Member, Node, RunView

__all__ = [
    "Change",
    "Checkpoint",
    "Event",
    "Grade",
    "Group",
    "Member",
    "Node",
    "Outcome",
    "Ramet",
    "RametError",
    "Run",
    "RunView",
]
