"""The process that builds slots and serves their DNS and domains.

    python -m hostagent.network.helper SOCKET_FD PLAN_JSON [UPLINK_INTERFACE]

With an uplink interface it makes a private hub; without, the host is the hub. It is a process of its own because one
with threads, as the agent is, cannot enter a user namespace, and so that guests' traffic never delays the agent. It
ends when the agent's end of the socket closes.
"""

import asyncio
import os
import resource
import socket
import sys
from collections import defaultdict

from hostagent.network import namespaces
from hostagent.network.border import Border
from hostagent.network.denials import Denials
from hostagent.network.fatal import or_die
from hostagent.network.host_border import HostBorder
from hostagent.network.messages import HELLO, MAX_BYTES, NOTICE, Reply, Request
from hostagent.network.plan import Plan
from hostagent.network.private_border import PrivateBorder
from hostagent.network.slots import Slots
from ramet.errors import explain


def main(socket_fd: str, plan_json: str, uplink_interface: str | None = None) -> None:
    agent, plan = socket.socket(fileno=int(socket_fd)), Plan.model_validate_json(plan_json)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        border: Border = PrivateBorder(plan, uplink_interface) if uplink_interface else HostBorder(plan)
    except Exception as error:
        _send(agent, _failure(HELLO, error))
        return
    _send(agent, Reply(serial=HELLO, hub_namespace=str(namespaces.path_of(border.hub_fd))))
    denied = Denials(lambda batch: _send(agent, Reply(serial=NOTICE, denials=batch)))
    asyncio.run(_Desk(agent, Slots(plan, border, denied)).serve())


class _Desk:
    def __init__(self, agent: socket.socket, slots: Slots) -> None:
        self._agent, self._slots = agent, slots
        self._turns: defaultdict[int | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        asyncio.get_running_loop().add_reader(self._agent, or_die, self._receive)
        await asyncio.Future()

    def _receive(self) -> None:
        packet = self._agent.recv(MAX_BYTES)
        if not packet:
            os._exit(0)  # A normal exit would first work through the threads' queues.
        request = Request.model_validate_json(packet)
        earlier = set(self._tasks) if request.action == "retire" else set()
        task = asyncio.create_task(self._answer(request, earlier))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        task.add_done_callback(lambda done: or_die(done.result))

    async def _answer(self, request: Request, after: set[asyncio.Task[None]]) -> None:
        async with self._turns[request.index]:
            if after:
                await asyncio.wait(after)
            try:
                fd = await self._carry_out(request)
            except Exception as error:
                _send(self._agent, _failure(request.serial, error))
                return
            _send(self._agent, Reply(serial=request.serial), fd)
            if fd is not None:
                os.close(fd)

    async def _carry_out(self, request: Request) -> int | None:
        match request.action, request.index:
            case "add" | "add_in_background", int(index):
                return await self._slots.add(index, urgent=request.action == "add")
            case "adopt", int(index):
                await self._slots.adopt(index, request.namespace, request.policy)
            case "enforce", int(index):
                await self._slots.enforce(index, request.policy)
            case "unplug", int(index):
                await self._slots.unplug(index)
            case "guard", None:
                await self._slots.guard()
            case "reclaim", None:
                await self._slots.reclaim()
            case "retire", None:
                await self._slots.retire()
            case _:
                raise AssertionError(request)
        return None


def _send(agent: socket.socket, reply: Reply, fd: int | None = None) -> None:
    socket.send_fds(agent, [reply.model_dump_json().encode()], [] if fd is None else [fd])


def _failure(serial: int, error: Exception) -> Reply:
    explained = explain(error)
    return Reply(serial=serial, error_code=explained.code, error_message=str(explained))


if __name__ == "__main__":
    or_die(lambda: main(*sys.argv[1:]))
    os._exit(0)
