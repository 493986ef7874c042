"""Request ids, counts and log lines, and the monitor's listener."""

import asyncio
import json
import re
import subprocess
import sys

import httpx
import pytest
import structlog
from prometheus_client import REGISTRY
from starlette.responses import Response

from controlplane.gateway.address import Address
from hostagent.envd import app as protocol
from ramet.config import Settings
from ramet.errors import NoCapacity, NotFound, SetupError
from ramet.tasks import Background
from ramet.telemetry.context import agent_headers, request_id
from ramet.telemetry.metrics import STARTS
from ramet.telemetry.monitor import Subject, monitoring
from ramet.telemetry.phases import lap, timed
from ramet.telemetry.requests import PROTOCOL_CALLS, Observed
from ramet.web import new_app
from tests.server import free_port


def client_of(app, service="controlplane", **settings):
    transport = httpx.ASGITransport(Observed(app, service, Settings(**settings)))
    return httpx.AsyncClient(transport=transport, base_url="http://ramet")


def counted(operation, code):
    labels = {"service": "controlplane", "operation": operation, "code": code}
    return REGISTRY.get_sample_value("ramet_requests_total", labels) or 0


@pytest.fixture
def api():
    api = new_app("test", 1024)

    @api.api_route("/things/{sandbox_id}", methods=["GET", "POST"])
    async def thing(sandbox_id: str):
        if error := {"absent": NotFound, "full": NoCapacity}.get(sandbox_id):
            raise error("No.")
        return {name.decode(): value.decode() for name, value in agent_headers()}

    return api


async def test_a_request_gets_an_id_that_goes_back_to_the_client_and_on_to_the_agent(api):
    client = client_of(api)
    first, second = await client.get("/things/a"), await client.get("/things/absent")
    assert first.json() == {"ramet-request-id": first.headers["x-request-id"]}
    assert first.headers["x-request-id"] != second.headers["x-request-id"]
    assert (await client.get("/things/a", headers={"X-Request-Id": "job-7"})).headers["x-request-id"] == "job-7"
    assert request_id() is None


@pytest.mark.parametrize("given", [b"", b"two words", b"x" * 129, b"caf\xe9", b'"quoted"'])
async def test_an_id_that_is_unfit_for_a_log_is_replaced(api, given):
    response = await client_of(api).get("/things/a", headers={b"x-request-id": given})
    assert re.fullmatch("[0-9a-f]{16}", response.headers["x-request-id"])


async def test_work_that_outlives_a_request_does_not_keep_its_id():
    background, over, seen, tasks = Background(), asyncio.Event(), {}, []

    async def linger(name):
        during = request_id()
        await over.wait()
        seen[name] = (during, request_id())

    async def app(scope, receive, send):
        tasks.extend([asyncio.create_task(linger("task")), background.start("lingering", linger("background"))])
        await asyncio.sleep(0)
        await Response()(scope, receive, send)

    await client_of(app).get("/", headers={"X-Request-Id": "r1"})
    over.set()
    await asyncio.gather(*tasks)
    assert seen == {"task": ("r1", None), "background": (None, None)}


async def test_requests_are_counted_by_route_and_code_and_never_by_what_a_client_chose(api):
    expected = {
        ("GET /things/{sandbox_id}", "ok"): 2,
        ("GET /things/{sandbox_id}", "no_capacity"): 1,
        ("other", "not_found"): 2,
    }
    before, client = {key: counted(*key) for key in expected}, client_of(api)
    for path in ("/things/a", "/things/b", "/things/full", "/nowhere"):
        await client.get(path)
    await client.request("PURGE", "/things/a")
    assert {key: counted(*key) - before[key] for key in expected} == expected


async def test_a_server_in_a_sandbox_answers_for_itself():
    async def app(scope, receive, send):
        scope["ramet.address"] = Address("sandbox", 8000)
        await Response(status_code=500, headers={"x-request-id": "the guest's"})(scope, receive, send)

    before = counted("port", "ok")
    assert (await client_of(app).get("/files")).headers["x-request-id"] == "the guest's"
    assert counted("port", "ok") == before + 1


def test_every_call_of_the_sandbox_protocol_has_a_label():
    assert {f"/{name}" for name in PROTOCOL_CALLS} == {*protocol._UNARY, *protocol._STREAMING}


@pytest.mark.parametrize(
    ("setting", "sandboxes"),
    [("none", []), ("faults", ["full"]), ("changes", ["full", "b"]), ("all", ["a", "absent", "full", "b"])],
)
async def test_the_setting_chooses_the_requests_that_are_logged(api, setting, sandboxes):
    client = client_of(api, log_requests=setting)
    with structlog.testing.capture_logs() as lines:
        for name in ("a", "absent", "full"):
            await client.get(f"/things/{name}?signature=secret")
        await client.post("/things/b")
    assert [line["sandbox"] for line in lines] == sandboxes
    assert "secret" not in str(lines)


def test_work_is_counted_by_its_outcome_and_timed_only_if_it_succeeds():
    def figures():
        counts = [{"kind": "test", "code": code} for code in ("ok", "no_capacity", "cancelled")]
        timed = REGISTRY.get_sample_value("ramet_start_seconds_count", {"kind": "test"})
        return [*(REGISTRY.get_sample_value("ramet_starts_total", labels) for labels in counts), timed]

    with STARTS.measure("test"):
        pass
    for error in (NoCapacity, NoCapacity, asyncio.CancelledError):
        with pytest.raises(error), STARTS.measure("test"):
            raise error
    assert figures() == [1, 2, 1, 1]


async def test_operations_side_by_side_keep_their_own_phases_and_a_failure_is_logged_but_not_timed():
    async def child(name):
        with timed("hostagent", "inner", name):
            await asyncio.sleep(0)
            lap(name)
            if name == "bad":
                raise NoCapacity("No.")

    lap("outside")
    with structlog.testing.capture_logs() as lines, timed("hostagent", "outer"):
        await asyncio.gather(child("good"), child("bad"), return_exceptions=True)
        lap("children")
    assert [(line["code"], *line["phases_ms"]) for line in lines] == [
        ("ok", "good", "rest"),
        ("no_capacity", "bad", "rest"),
        ("ok", "children", "rest"),
    ]
    labels = [{"service": "hostagent", "operation": "inner", "phase": phase} for phase in ("good", "bad")]
    assert [REGISTRY.get_sample_value("ramet_phase_seconds_count", each) for each in labels] == [1, None]


async def test_a_service_is_alive_throughout_and_ready_only_while_it_serves():
    port, hindrance = free_port(), None
    client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False)

    async def health():
        live, ready = await client.get("/livez"), await client.get("/readyz")
        return live.status_code, ready.status_code, ready.text.strip()

    async with monitoring("127.0.0.1", port) as monitor, client:
        assert await health() == (200, 503, "starting")
        with monitor.watching(Subject(), Subject(lambda: hindrance)):
            assert await health() == (200, 200, "ok")
            hindrance = "tired"
            assert await health() == (200, 503, "tired")
        assert await health() == (200, 503, "stopping")
        assert "process_resident_memory_bytes" in (await client.get("/metrics")).text
        assert (await client.post("/metrics")).status_code == (await client.get("/sandboxes")).status_code == 404
        with pytest.raises(SetupError, match=f"port {port}.*a monitoring port of its own"):
            async with monitoring("127.0.0.1", port):
                pass


def test_a_json_log_holds_nothing_else_and_no_local_variable():
    program = """if True:
        import logging, warnings
        from ramet.config import Settings
        from ramet.progress import console, step
        from ramet.tasks import log_failure
        from ramet.telemetry.context import Served, current
        from ramet.telemetry.logs import configure_logs

        configure_logs(Settings(log_format="json"))
        with step("Waiting"):
            logging.getLogger("asyncio").error("two\\nlines")
        warnings.warn("old")
        console.print("Error: it broke")
        current.set(Served("r1"))
        try:
            password = "hunter" + "2"
            1 / 0
        except ZeroDivisionError as error:
            log_failure("dividing", error)
    """
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["level"] for line in lines] == ["info", "error", "info", "warning", "error", "error"]
    assert [line.get("request_id") for line in lines] == [None] * 5 + ["r1"]
    assert "ZeroDivisionError" in lines[-1]["exception"]
    assert "hunter2" not in log
