"""Files that tell a guest's programs where they now run."""

import asyncio
import json
from contextlib import suppress

from hostagent.guest.streams import GuestError
from hostagent.network.base import GATEWAY_ADDRESS
from hostagent.sandbox import Sandbox
from hostagent.templates.shell import read_bytes, write_bytes

ENVS_FILE = "/run/ramet/envs.json"
HOSTS_MARK = b"# This sandbox"
PATIENCE_S = 10


async def _list_hostname(sandbox: Sandbox) -> None:
    before = await read_bytes(sandbox.guest, "/etc/hosts") or b""
    others = [line for line in before.splitlines() if not line.endswith(HOSTS_MARK)]
    after = b"\n".join([*others, b"127.0.1.1 %s %s\n" % (sandbox.id.encode(), HOSTS_MARK)])
    if after != before:
        await write_bytes(sandbox.guest, "/etc/hosts", after)


async def settle(sandbox: Sandbox) -> None:
    """After each start. A workload that has filled its disk or locked these files must still be able to start."""
    workload = sandbox.workload
    if not (workload.startup or workload.lists_hostname):
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE_S):
            if workload.startup:
                # The start command has run since before this sandbox's variables were known.
                with suppress(GuestError):
                    await write_bytes(sandbox.guest, ENVS_FILE, json.dumps(workload.envs).encode())
            if workload.lists_hostname:
                with suppress(GuestError):
                    await _list_hostname(sandbox)


async def settle_boot(sandbox: Sandbox) -> None:
    with suppress(TimeoutError, GuestError):
        async with asyncio.timeout(PATIENCE_S):
            # It may be a link to a file of some resolver that does not run here.
            await sandbox.guest.remove("root", "/etc/resolv.conf")
            await write_bytes(sandbox.guest, "/etc/resolv.conf", f"nameserver {GATEWAY_ADDRESS}\n".encode())
    await settle(sandbox)
