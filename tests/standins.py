"""A cluster within one process: real replicas, PostgreSQL, joins and TLS, in front of agents that run no VMs.

A stand-in can be told to stall at any call, which a real agent cannot. tests/cluster does the rest with real ones.
"""

import asyncio
import json
import secrets
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from controlplane.api.app import create_app
from controlplane.assembly import open_plane
from controlplane.db import catalogue, sandboxes
from controlplane.db.database import SECOND, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.states import State
from hostagent import api as agent_api
from hostagent.membership import Membership
from ramet import service
from ramet.config import Settings
from ramet.errors import NotFound, SandboxGone
from ramet.ids import new_api_key, new_id
from ramet.traffic_wire import ABSENT_HEADER, FRAME
from ramet.web import error_response, new_app
from ramet.wire import AGENT_PREFIX, SANDBOX_ID_HEADER, BaseTemplate, HostFacts, Report, Resources, SetNetwork

SIZE = Resources(cpu_count=1, memory_mb=512, disk_mb=1024)
FACTS = HostFacts(
    host_class="one", disk_format="qcow2", cpu_count=2, memory_mb=4096, promisable_mb=8192, spare_mb=99, max_sandboxes=9
)


async def until(condition, timeout_s=60):
    """The deadline only turns a hang into a failure."""
    async with asyncio.timeout(timeout_s):
        while not (result := await value if asyncio.iscoroutine(value := condition()) else value):
            await asyncio.sleep(0.02)
    return result


@asynccontextmanager
async def listening(app, listener, tls=None):
    options = {"ssl_context_factory": lambda *_: tls} if tls else {}
    server = service.Server(app, **options)
    listener.listen()
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = server.force_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        for request in server.server_state.tasks:
            request.cancel()
        await task


class Wire:
    """A TCP proxy. Once `cut`, it swallows everything on old and new connections, and closes none."""

    def __init__(self, port):
        self._target, self.cut, self._tasks = port, False, set()

    async def _pump(self, reader, writer):
        is_lost = False
        while data := await reader.read(1 << 16):
            if not (is_lost := is_lost or self.cut):
                writer.write(data)
        if not (is_lost or self.cut):
            writer.close()

    async def _carry(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        ends = [writer]
        try:
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", self._target)
            ends.append(inner_writer)
            await asyncio.gather(self._pump(reader, inner_writer), self._pump(inner_reader, writer))
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            for end in ends:
                end.close()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class StandIn:
    def __init__(self, name):
        self.name, self.running, self.busy, self.snapshots = name, {}, [], set()
        self.deleted, self.policies, self.reports, self.gate = [], [], 0, asyncio.Event()
        self.gate.set()
        self.ended, self.facts = {}, FACTS
        self.runs = SimpleNamespace(running=self.running, pauses={})

    def run(self, row):
        run = SimpleNamespace(epoch=row.epoch, access_token=row.access_token, sandbox=SimpleNamespace(gone=None))
        self.running[row.id] = run

    def report(self):
        self.reports += 1
        running = {name: run.epoch for name, run in self.running.items()}
        return Report(running=running, ended=self.ended, busy=self.busy, facts=self.facts)

    def app(self):
        app = new_app("stand-in", 1 << 20)
        app.include_router(agent_api._cluster_routes(self))

        @app.get(AGENT_PREFIX + "/report")
        async def report():
            return self.report()

        @app.get(AGENT_PREFIX + "/base-template")
        async def base():
            return BaseTemplate(snapshot_id="base-1", resources=SIZE)

        @app.delete(AGENT_PREFIX + "/sandboxes/{name}")
        async def stop(name: str, epoch: int):
            if name in self.running and self.running[name].epoch <= epoch:
                del self.running[name]

        @app.put(AGENT_PREFIX + "/sandboxes/{name}/network")
        async def network(name: str, request: SetNetwork):
            self.policies.append(request.network)
            await self.gate.wait()

        @app.get(AGENT_PREFIX + "/snapshots/{name}")
        async def status(name: str):
            if name not in self.snapshots:
                raise NotFound("There is no such snapshot.")
            return {"durable": True}

        @app.delete(AGENT_PREFIX + "/snapshots/{name}")
        async def delete(name: str):
            self.deleted.append(name)

        @app.get("/files")
        async def files(request: Request):
            if SANDBOX_ID_HEADER not in request.headers:
                return Response("invalid signature", 401)
            if request.headers[SANDBOX_ID_HEADER] in self.running:
                return Response(self.name)
            response = error_response(SandboxGone("it is not running"), 502)
            response.headers[ABSENT_HEADER] = "true"
            return response

        @app.post("/process.Process/Start")
        async def command():
            async def frames():
                yield FRAME.pack(0, 2) + json.dumps({}).encode()
                await asyncio.Event().wait()

            return StreamingResponse(frames(), media_type="application/connect+json")

        return app


class Cluster(AsyncExitStack):
    new_host = StandIn

    def __init__(self, directory, database_url):
        super().__init__()
        self.directory, self.token, self.api_key, self.admin_key = (
            directory,
            secrets.token_hex(32),
            new_api_key(),
            "k" * 32,
        )
        (directory / "token").write_text(self.token)
        (directory / "admin").write_text(self.admin_key)
        self.planes = []
        self._settings = {
            "join_token_file": directory / "token",
            "admin_key_file": directory / "admin",
            "database_url": database_url,
            "database_timeout_s": 3,
            "host_silent_s": 3,
            "replica_silent_s": 3,
        }

    def settings(self, name, **more):
        (self.directory / name).mkdir(exist_ok=True)
        return Settings(**self._settings | {"home": self.directory / name} | more)

    async def replica(self, listener=None, **more):
        stack = await self.enter_async_context(AsyncExitStack())
        plane = await stack.enter_async_context(open_plane(self.settings(new_id(), **more), None, self.api_key))
        listener = stack.enter_context(listener or service.bind("127.0.0.1", 0, ""))
        plane.url, plane.stop = f"http://127.0.0.1:{listener.getsockname()[1]}", stack.aclose
        await stack.enter_async_context(listening(create_app(plane, "localhost"), listener))
        client = httpx.AsyncClient(base_url=plane.url, trust_env=False, timeout=60, verify=False)
        plane.http = await stack.enter_async_context(client)
        self.planes.append(plane)
        return plane

    def membership(self, name, *, home=None, token=None, **more):
        given = {"host_id": name, "join_url": [plane.url for plane in self.planes]} | more
        return Membership(self.settings(home or name, **given), token or self.token)

    async def host(self, name, **more):
        host, stack = self.new_host(name), await self.enter_async_context(AsyncExitStack())
        listener = stack.enter_context(service.bind("127.0.0.1", 0, ""))
        host.port, host.stop = listener.getsockname()[1], stack.aclose
        host.wire = await stack.enter_async_context(Wire(host.port))
        host.membership = self.membership(name, agent_address=f"127.0.0.1:{host.wire.port}", **more)
        app = host.membership.noting_calls(host.app())
        await stack.enter_async_context(listening(app, listener, await host.membership.tls()))
        stack.callback(asyncio.create_task(host.membership.keep()).cancel)
        return host

    async def hosts(self, *names):
        hosts = [await self.host(name) for name in names]
        await until(lambda: all(plane.fleet.answers(name) for plane in self.planes for name in names))
        return hosts

    async def snapshot(self, host_name, **columns):
        name = new_id("snap-")

        def add(db):
            values = {"id": name, "team_id": "default", "host_id": host_name, "has_memory": True} | columns
            db.execute(catalogue.snapshots.insert().values(values | SIZE.model_dump()))

        await self.planes[-1].database.run(add)
        return columns.get("id", name)

    async def sandbox(self, host, state=State.RUNNING, **columns):
        """Its row, and its run if it is running."""
        unset = dict.fromkeys(("template_name", "parent_id", "snapshot_id", "next_snapshot_id", "end_reason"))
        values = unset | SIZE.model_dump() | {"started_at": now(), "ends_at": now() + 3600 * SECOND, "epoch": 1}
        values |= {
            "id": new_id(),
            "team_id": "default",
            "template_id": "base",
            "access_token": new_id(),
            "metadata": {},
        }
        row = SandboxRow(host_id=host.name, state=state, **values | columns)
        host.busy.append(row.id)
        await self.planes[-1].database.run(sandboxes.add, [row])
        if state == State.RUNNING:
            host.run(row)
        host.busy.remove(row.id)
        return row

    async def row(self, row):
        return await self.planes[-1].database.read(sandboxes.get, row.id)
