"""A long-running child process whose last words are kept for the log."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL, PIPE
from typing import Self

_KEPT_BYTES = 2000


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.pid = process.pid
        self._process = process
        self._ended = asyncio.create_task(self._follow())

    @classmethod
    async def start(cls, command: Sequence[str], pass_fds: Sequence[int], env: Mapping[str, str]) -> Self:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=PIPE,
            pass_fds=pass_fds,
            env=env,
            start_new_session=True,  # Ctrl-C goes to the agent alone, which may still need the network.
        )
        return cls(process)

    async def wait(self) -> str:
        """Return how the process ended."""
        return await asyncio.shield(self._ended)

    async def stop(self) -> str:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        return await self.wait()

    async def _follow(self) -> str:
        assert self._process.stderr is not None
        # Only the end is kept, since a guest can make slirp4netns complain without limit.
        tail = b""
        while chunk := await self._process.stderr.read(65536):
            tail = (tail + chunk)[-_KEPT_BYTES:]
        status = await self._process.wait()
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        last_words = " / ".join(tail.decode(errors="replace").strip().splitlines()[-4:])
        return f"{ending}: {last_words}" if last_words else ending
