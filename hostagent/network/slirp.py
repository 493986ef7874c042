"""An uplink that needs no root: slirp4netns turns the hub's packets into ordinary sockets of the host."""

import asyncio
import contextlib
import resource
import socket

import structlog

from hostagent.network.ranges import SLIRP_NETWORK
from hostagent.network.uplink import Uplink
from hostagent.programs import Child, find
from ramet.errors import SetupError

log = structlog.get_logger(__name__)

_START_TIMEOUT_S = 30
_FIRST_RESTART_DELAY_S = 0.1
_LAST_RESTART_DELAY_S = 5.0
# The options that confine slirp4netns itself, strictest first.
_CONFINEMENTS: list[list[str]] = [["--enable-sandbox", "--enable-seccomp"], ["--enable-seccomp"], []]


class SlirpUplink(Uplink):
    description = "slirp4netns"
    interface = "uplink"

    def __init__(self) -> None:
        self._slirp4netns = find("slirp4netns", package="slirp4netns")
        self._nsenter = find("nsenter", package="util-linux")
        self._child: Child | None = None
        self._lifeline: socket.socket | None = None
        self._supervisor: asyncio.Task[None] | None = None

    async def connect(self, helper_pid: int, hub: str) -> None:
        *stricter, loosest = _CONFINEMENTS
        for options in stricter:
            try:
                await self._start(helper_pid, hub, options)
                break
            except SetupError as error:
                log.warning("slirp4netns does not start with these options", options=options, reason=str(error))
        else:
            options = loosest
            await self._start(helper_pid, hub, options)
        self._supervisor = asyncio.create_task(self._keep_running(helper_pid, hub, options))

    async def disconnect(self) -> None:
        if self._supervisor is not None:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
            self._supervisor = None
        await self._stop()

    async def _keep_running(self, helper_pid: int, hub: str, options: list[str]) -> None:
        while self._child is not None:
            log.warning("slirp4netns died, and guests' open connections with it", ending=await self._child.ending())
            await self._stop()
            delay_s = _FIRST_RESTART_DELAY_S
            while self._child is None:
                await asyncio.sleep(delay_s)
                try:
                    await self._start(helper_pid, hub, options)
                except (SetupError, OSError) as error:
                    log.error("cannot restart slirp4netns", reason=str(error))
                    delay_s = min(2 * delay_s, _LAST_RESTART_DELAY_S)

    async def _start(self, helper_pid: int, hub: str, options: list[str]) -> None:
        # slirp4netns exits at any event on its exit fd, such as the hang-up when the agent dies.
        lifeline, exit_end = socket.socketpair()
        self._lifeline = lifeline
        lifeline.setblocking(False)
        with exit_end, exit_end.dup() as ready_end:
            # In the hub's user namespace it has no power over the host, even when the agent is root.
            command = [self._nsenter, f"--user=/proc/{helper_pid}/ns/user", "--preserve-credentials"]
            command += [
                self._slirp4netns,
                "--configure",
                f"--cidr={SLIRP_NETWORK}",
                "--disable-host-loopback",
                *options,
            ]
            command += [f"--exit-fd={exit_end.fileno()}", f"--ready-fd={ready_end.fileno()}"]
            command += ["--netns-type=path", hub, self.interface]
            try:
                child = self._child = Child(command, pass_fds=[exit_end.fileno(), ready_end.fileno()])
            except BaseException:
                lifeline.close()
                raise
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                if await asyncio.get_running_loop().sock_recv(lifeline, 1):
                    _allow_many_sockets(child.pid)
                    return
                ending = await child.ending()
        except TimeoutError:
            ending = f"not ready after {_START_TIMEOUT_S} s"
        await self._stop()
        raise SetupError(f"slirp4netns did not start ({ending})")

    async def _stop(self) -> None:
        if self._lifeline is not None:
            self._lifeline.close()
        if self._child is not None:
            await self._child.kill()
        self._child = self._lifeline = None


def _allow_many_sockets(pid: int) -> None:
    # Every flow of every guest is a socket of this one process, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ProcessLookupError):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (hard, hard))
