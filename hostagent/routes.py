"""The control plane's calls on sandboxes and snapshots."""

from fastapi import APIRouter, Response

from hostagent.agent import HostAgent
from hostagent.moves import routes as moves
from hostagent.sharing.routes import routes as sharing_routes
from ramet.blame import End
from ramet.telemetry.metrics import CAPTURES, STARTS
from ramet.telemetry.phases import timed
from ramet.wire import (
    AGENT_PREFIX,
    BaseTemplate,
    Capture,
    Identifier,
    LogLine,
    Metric,
    Report,
    SetNetwork,
    SnapshotStatus,
    Start,
)


def routes(agent: HostAgent) -> APIRouter:
    router = APIRouter(prefix=AGENT_PREFIX)
    router.include_router(moves.routes(agent.runs))

    @router.put("/sandboxes/{sandbox_id}", status_code=204)
    async def start(sandbox_id: Identifier, request: Start) -> None:
        kind = "resume" if request.resumes else "create"
        with STARTS.measure(kind), timed("hostagent", kind, sandbox_id):
            await agent.start(sandbox_id, request)

    @router.post("/sandboxes/{sandbox_id}/captures", status_code=204)
    async def capture(sandbox_id: Identifier, request: Capture) -> None:
        with CAPTURES.measure(request.purpose), timed("hostagent", request.purpose, sandbox_id):
            await agent.capture(sandbox_id, request)

    @router.delete("/sandboxes/{sandbox_id}/pauses/{snapshot_id}", status_code=204)
    async def call_off_pause(sandbox_id: Identifier, snapshot_id: Identifier, epoch: int) -> None:
        agent.call_off_pause(sandbox_id, epoch, snapshot_id)

    @router.put("/sandboxes/{sandbox_id}/network", status_code=204)
    async def set_network(sandbox_id: Identifier, request: SetNetwork) -> None:
        await agent.set_network(sandbox_id, request)

    @router.delete("/sandboxes/{sandbox_id}", status_code=204)
    async def stop(sandbox_id: Identifier, epoch: int, end: End = End.KILLED) -> None:
        with timed("hostagent", "kill", sandbox_id):
            await agent.runs.kill(sandbox_id, epoch, end)

    @router.get("/sandboxes/{sandbox_id}/logs")
    async def logs(sandbox_id: Identifier) -> list[LogLine]:
        if run := agent.runs.running.get(sandbox_id):
            await agent.runs.crew.catch_up(run.sandbox)
        return agent.runs.history(sandbox_id).log.lines()

    @router.get("/sandboxes/{sandbox_id}/metrics")
    async def metrics(sandbox_id: Identifier) -> list[Metric]:
        return await agent.sampler.metrics(sandbox_id)

    @router.get("/snapshots/{snapshot_id}")
    async def snapshot_status(snapshot_id: Identifier) -> SnapshotStatus:
        snapshots = agent.storage.snapshots
        return agent.reporter.status(await snapshots.find(snapshot_id), snapshots.is_durable(snapshot_id))

    @router.post("/snapshots/{snapshot_id}/publish", status_code=204)
    async def publish(snapshot_id: Identifier) -> None:
        await agent.storage.snapshots.upload(snapshot_id)

    @router.delete("/snapshots/{snapshot_id}", status_code=204)
    async def delete_snapshot(snapshot_id: Identifier) -> None:
        await agent.delete_snapshot(snapshot_id)

    @router.get("/journal")
    async def journal(after: int, fresh: bool = False) -> Response:
        if fresh:
            await agent.runs.crew.hear_out()
        return Response(agent.runs.journal.read(after), media_type="application/json")

    @router.get("/base-template")
    async def base_template() -> BaseTemplate:
        return BaseTemplate(snapshot_id=agent.base_template.id, resources=agent.base_template.resources)

    @router.get("/report")
    async def report() -> Report:
        return agent.report()

    router.include_router(sharing_routes(agent.prefetcher, agent.sharing))
    return router
