"""The reverse proxy to servers in sandboxes: who may pass, and how many at once.

The gateway speaks HTTP to the server itself, through a tunnel. So nothing that a client sends is ever a header or a
path to the host agent, and nothing that the agent is told reaches the guest.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress

from starlette.types import Receive, Scope, Send

from controlplane.db.sandbox_row import SandboxRow
from controlplane.gateway import raw
from controlplane.gateway.access import check_access_token, check_port
from controlplane.gateway.address import Address
from controlplane.gateway.guest_tls import TlsTunnel
from controlplane.gateway.headers import request_for
from controlplane.gateway.presence import TRIES, Presence
from controlplane.gateway.relay import Relay
from controlplane.gateway.routes import Recent
from controlplane.gateway.tunnel import Tunnel, dial
from controlplane.plane import Plane
from ramet.errors import HostUnreachable, InvalidRequest, RametError, RateLimited, SandboxGone
from ramet.traffic_wire import RAW_PORT_PREFIX
from ramet.upgrades import UPGRADE

# A tunnel that the server closes in this time leaves its connection to the agent fit for the next one.
CLOSE_WAIT_S = 0.25
ROWS_KEPT = 4096


class Ports:
    def __init__(self, plane: Plane, presence: Presence, domain: str) -> None:
        self._plane, self._presence, self._domain = plane, presence, domain
        self._open, self._rows = Counter[str](), Recent[SandboxRow](ROWS_KEPT)

    @contextmanager
    def _counted(self, sandbox_id: str) -> Iterator[None]:
        if self._open[sandbox_id] >= (limit := self._plane.settings.max_port_connections):
            raise RateLimited(
                f"The sandbox has {limit} open connections to its ports, which is the limit RAMET_MAX_PORT_CONNECTIONS."
            )
        self._open[sandbox_id] += 1
        try:
            yield
        finally:
            self._open[sandbox_id] -= 1
            if not self._open[sandbox_id]:
                del self._open[sandbox_id]

    async def _row(self, sandbox_id: str) -> SandboxRow:
        """Who may pass never changes, so an old row will do while the database is away."""
        if not self._plane.fleet.is_cluster:
            return await self._presence.row(sandbox_id)
        known = self._rows.get(sandbox_id)
        row = (
            (await self._presence.row_if_prompt(sandbox_id) or known) if known else await self._presence.row(sandbox_id)
        )
        self._rows.put(sandbox_id, row)
        return row

    async def _dial(
        self, stack: AsyncExitStack, row: SandboxRow, address: Address, *, loopback: bool, half_close: bool
    ) -> Tunnel:
        absence: RametError
        for _ in range(TRIES):
            host = await self._presence.host_of(row.id, lambda _: True)
            try:
                dialling = dial(host, address, loopback=loopback, half_close=half_close)
                return await stack.enter_async_context(dialling)
            except SandboxGone as gone:
                absence = gone
                await self._presence.recall(row.id, host, absence, lambda _: True)
            except HostUnreachable as error:
                absence = error
                if not await self._presence.has_left(row.id, host):
                    raise
        raise absence

    async def serve(self, address: Address, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises only before the response begins. The request's body is left unread until the port is reached."""
        row = await self._row(address.sandbox_id)
        check_port(scope, row, address.port)
        upgrade, host = UPGRADE in scope.get("extensions", {}), f"{address.port}-{row.id}.{self._domain}"
        request = request_for(scope, row, address.port, host, upgrade=upgrade)
        async with AsyncExitStack() as stack:
            with self._counted(row.id):
                tunnel = await self._dial(
                    stack, row, address, loopback=row.options.expose_localhost, half_close=upgrade
                )
                pipe: Tunnel | TlsTunnel = tunnel
                if address.port in row.options.https_ports:
                    pipe = TlsTunnel(tunnel, host.partition(":")[0])
                    await pipe.shake_hands()
                relay = Relay(pipe, receive, send, self._plane.settings.max_header_kb)
                whole = await relay.run(request, upgrade=upgrade)
            if whole:
                with suppress(TimeoutError, RametError):
                    async with asyncio.timeout(CLOSE_WAIT_S):
                        while await tunnel.read():
                            pass

    async def serve_raw(self, sandbox_id: str, scope: Scope, receive: Receive, send: Send) -> None:
        """For whoever has the access token, and so could reach the port with a command anyway."""
        port = scope["path"].removeprefix(RAW_PORT_PREFIX)
        if not (
            re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 1 << 16 and UPGRADE in scope.get("extensions", {})
        ):
            raise InvalidRequest(f"{RAW_PORT_PREFIX}PORT takes a port from 1 to 65535, and `Upgrade: websocket`.")
        row, address = await self._row(sandbox_id), Address(sandbox_id, int(port))
        check_access_token(scope, row)
        async with AsyncExitStack() as stack:
            with self._counted(row.id):
                await raw.carry(await self._dial(stack, row, address, loopback=True, half_close=True), receive, send)
