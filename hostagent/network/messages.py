"""What the agent and its network helper say to each other: one JSON object in each packet of a socket pair."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self

MAX_BYTES = 65536
SLOT_INDEXES = 1 << 22

HUB = -1
"""The index in the helper's first reply, which nobody asks for and which says whether the hub stands."""


@dataclass(frozen=True)
class _Message:
    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, packet: bytes) -> Self:
        return cls(**json.loads(packet))


@dataclass(frozen=True)
class Request(_Message):
    action: Literal["add", "add_in_background", "unplug"]
    index: int


@dataclass(frozen=True)
class Reply(_Message):
    """Answers an "add". On success, the packet carries the tap."""

    index: int
    error_code: str | None = None
    error_message: str = ""
