"""Grades a rollout by its files alone, in a VM of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ramet.client.session import Session, Which
from ramet.remote.inside import Ended, Inside, Output

KEPT_OUTPUT_BYTES = 1 << 20
SETUP_S = 600
"""How much longer than its command the grader's VM may live."""

Files = Mapping[str, str | bytes | Path]


@dataclass(frozen=True)
class Grade:
    reward: float
    exit_code: int | None
    """None if the grader was killed at its timeout."""
    stdout: str
    """Its last MiB, as of `stderr`."""
    stderr: str
    grader_id: str


def _content(given: str | bytes | Path) -> bytes:
    if isinstance(given, Path):
        return given.read_bytes()
    return given.encode() if isinstance(given, str) else given


def run_grader(
    session: Session,
    rollout: Which,
    command: str,
    *,
    files: Files,
    envs: Mapping[str, str],
    cwd: str | None,
    user: str | None,
    timeout: float,
    network: bool,
) -> Grade:
    """Its reward is 1 if the command succeeded, and else 0."""
    contents = {path: _content(given) for path, given in files.items()}
    wanted = {"purpose": "grader", "timeout_s": math.ceil(timeout) + SETUP_S, "keep_network": network}
    outputs, status = {"stdout": bytearray(), "stderr": bytearray()}, None
    with session.killing(session.fork(rollout, **wanted)) as grader_id:
        inside = Inside.of(session.api, grader_id, user)
        for path, content in contents.items():
            inside.remove(path)  # The rollout may have left a link there, to a file of its own or to nowhere.
            inside.write(path, content)
        # Not a login shell, which would first run the profile that the rollout could write.
        for event in inside.run(["/bin/sh", "-c", command], envs=envs, cwd=cwd, timeout_s=timeout):
            if isinstance(event, Output):
                outputs[event.channel] += event.data
                del outputs[event.channel][:-KEPT_OUTPUT_BYTES]
            elif isinstance(event, Ended):
                status = event.status
    stdout, stderr = (each.decode(errors="replace") for each in outputs.values())
    return Grade(float(status == 0), status, stdout, stderr, grader_id)
