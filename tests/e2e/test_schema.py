"""schemathesis sends what the API's own OpenAPI description allows, and what it does not. Nothing may give a 5xx."""

import shutil

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.installed import ON_HOST
from tests.server import Server

EXAMPLES = 12


@pytest.mark.skipif(ON_HOST, reason="it needs a Ramet with settings of its own, and an onboarded host has one Ramet")
def test_no_request_gets_a_server_error(base_image, tmp_path):
    # With one vCPU and two sandboxes at most, a lucky create costs little.
    server = Server(tmp_path, max_sandboxes=2, max_cpu_count=1, warm_pool=0, uplink="none")
    try:
        server.start()
        statuses = _fuzz(server)
    finally:
        server.close()
        shutil.rmtree(server.home)
    assert len(statuses) >= 40
    assert {200, 201, 204, 400, 404} <= set().union(*statuses.values())


def _fuzz(server):
    """Returns the statuses that each operation gave."""
    key = {"X-API-KEY": server.variables["E2B_API_KEY"]}
    schema = schemathesis.openapi.from_dict(server.http("GET", "/openapi.json").json())
    build = server.http("POST", "/v3/templates", json={"name": "fuzzed"}).json()
    real = {"template_id": build["templateID"], "build_id": build["buildID"], "name": "fuzzed"}
    statuses = {}

    def live_sandbox():
        for found in server.http("GET", "/v2/sandboxes").json():
            if found["sandboxID"] != real.get("sandbox_id") or found["state"] != "running":
                server.http("DELETE", f"/sandboxes/{found['sandboxID']}")
        if server.http("GET", f"/sandboxes/{real.get('sandbox_id')}").is_error:
            real["sandbox_id"] = server.http("POST", "/v2/sandboxes", json={"timeout": 3600}).json()["sandboxID"]

    # Deletions go last, so that the others find what they name.
    operations = sorted((result.ok() for result in schema.get_all_operations()), key=lambda op: op.method == "delete")
    for operation in operations:
        live_sandbox()
        cases = st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in _modes(operation)))

        @settings(max_examples=EXAMPLES, phases=[Phase.generate])
        @given(case=cases, of_something_real=st.booleans())
        def send(case, of_something_real):
            if of_something_real and case.path_parameters:
                case.path_parameters = {name: real.get(name, made) for name, made in case.path_parameters.items()}
            response = case.call(base_url=server.url, headers=key, timeout=120)
            statuses.setdefault(case.operation.label, set()).add(response.status_code)
            assert response.status_code < 500, (case.as_curl_command(), response.text)

        send()
    return statuses


def _modes(operation):
    """One that takes only free text has no invalid form."""
    positive, negative = schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE
    return (positive, negative) if len(operation.body) or len(operation.query) else (positive,)
