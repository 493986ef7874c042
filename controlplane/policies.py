"""Keeps the network policy that a host enforces equal to the one in the database.

A change is recorded as unconfirmed before the host hears of it, and stays so until the host has taken that very policy.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from controlplane.db import replicas, sandboxes
from controlplane.db.database import DatabaseUnavailable
from controlplane.db.sandbox_row import SandboxRow
from controlplane.plane import Plane
from controlplane.states import State
from ramet.errors import Busy, HostUnreachable, RametError, SandboxGone
from ramet.network_policy import NetworkPolicy
from ramet.tasks import log_failure
from ramet.wire import SetNetwork

TURN_WAIT_S = 45
_TURN_POLL_S = 0.02


@asynccontextmanager
async def _turn(plane: Plane, sandbox_id: str) -> AsyncIterator[bool]:
    """One change of a sandbox at a time among all replicas, so that the host sees them in the database's order."""
    name, is_shared = f"network of {sandbox_id}", plane.fleet.is_cluster
    if name in plane.busy:
        yield False
        return
    with plane.working_on(name):
        is_ours = not is_shared or await plane.database.run(replicas.take_turn, name, plane.id)
        try:
            yield is_ours
        finally:
            if is_shared and is_ours:
                with suppress(DatabaseUnavailable):  # Then the heartbeat gives it up.
                    await plane.database.run(replicas.end_turn, name, plane.id)


async def change(plane: Plane, row: SandboxRow, policy: NetworkPolicy) -> bool:
    """False if the sandbox has left the state in which `row` saw it. If the host refuses, the old policy stands."""
    deadline = time.monotonic() + TURN_WAIT_S
    while time.monotonic() < deadline:
        async with _turn(plane, row.id) as is_ours:
            if is_ours:
                return await _change(plane, row, policy)
        await asyncio.sleep(_TURN_POLL_S)
    raise Busy(f"Another change to the network of sandbox {row.id} is still under way.")


async def _change(plane: Plane, row: SandboxRow, policy: NetworkPolicy) -> bool:
    previous = await plane.database.run(sandboxes.propose_network, row, policy)
    if previous is None:
        return False
    try:
        await _send(plane, row, policy)
    except HostUnreachable as error:
        raise HostUnreachable(f"{error} The new network policy is recorded, and holds once it answers.") from None
    except Exception:
        await plane.database.run(sandboxes.withdraw_network, row.id, policy, previous)
        raise
    return True


async def resend(plane: Plane, sandbox_id: str) -> None:
    """Finish a change that a crash or an outage cut short."""
    async with _turn(plane, sandbox_id) as is_ours:
        row = await plane.database.read(sandboxes.get, sandbox_id) if is_ours else None
        if row is None or row.state != State.RUNNING:
            return
        try:
            await _send(plane, row, row.network)
        except HostUnreachable:
            raise
        except SandboxGone:
            pass  # A resume carries the policy.
        except RametError as error:
            log_failure("applying a network policy", error, sandbox=row.id)


async def resend_unconfirmed(plane: Plane) -> None:
    for row in await plane.database.read(sandboxes.with_unconfirmed_network):
        await resend(plane, row.id)


async def _send(plane: Plane, row: SandboxRow, policy: NetworkPolicy) -> None:
    await plane.fleet.host(row.host_id).set_network(row.id, SetNetwork(epoch=row.epoch, network=policy))
    with suppress(DatabaseUnavailable):  # It holds all the same, and is sent once more.
        await plane.database.run_unsynced(sandboxes.confirm_network, row.id, policy)
