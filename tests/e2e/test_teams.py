"""Teams through the API and the command line: their keys, their quotas, and that each sees only its own."""

import json
import re

import pytest
from e2b import RateLimitException, Sandbox

from ramet import keys
from ramet.host_wire import HOSTS_PATH
from ramet.ids import new_id
from ramet.import_wire import IMPORTS_PATH
from ramet.prefetch_wire import PREFETCHES_PATH
from ramet.team_wire import TEAMS_PATH
from tests.installed import ON_HOST
from tests.server import eventually

pytestmark = pytest.mark.skipif(ON_HOST, reason="teams cannot be deleted, and an onboarded host's Ramet lasts")

FILES = "f" * 64
# What a route needs in order to get past validation.
BODIES = {
    "/timeout": {"timeout": 1},
    "/network": {"denyOut": ["0.0.0.0/0"]},
    "/paused-retention": {"pausedRetentionSeconds": 1},
    "/rollback": {"snapshot": "base"},
    "/close": {"action": "kill"},
    "/builds/{build_id}": {"fromTemplate": "base"},
}


@pytest.fixture
def admin(ramet):
    keys.make_once(ramet.home / "admin-key", keys.new_admin_key())
    header = {keys.ADMIN_HEADER: (ramet.home / "admin-key").read_text().strip()}
    return lambda method, path="", **options: ramet.http(method, TEAMS_PATH + path, header, **options)


@pytest.fixture
def team(admin):
    """A new one's id and first key."""
    issued = admin("POST", json={"id": new_id("t")}).json()
    return issued["team_id"], issued["key"]


def operations(ramet):
    paths = ramet.http("GET", "/openapi.json").json()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def test_every_route_needs_its_own_kind_of_key(ramet, admin):
    admin_key = (ramet.home / "admin-key").read_text().strip()
    team_key, found = ramet.variables["E2B_API_KEY"], operations(ramet)
    assert len(found) > 50
    for method, path in found:
        if path != "/health":
            wrong = team_key if path.startswith("/admin/") else admin_key
            headers = {"X-API-KEY": wrong, keys.ADMIN_HEADER: wrong}
            assert ramet.http(method, re.sub(r"{\w+}", FILES, path), headers).status_code == 401, (method, path)


def test_no_route_shows_or_changes_what_is_another_teams(ramet, sandbox, team):
    def other(method, path, **options):
        return ramet.http(method, path, {"X-API-KEY": team[1]}, **options)

    name, sandbox_id = new_id("secret"), sandbox.sandbox_id
    sandbox.create_snapshot(name=name)
    build = ramet.http("POST", "/v3/templates", json={"name": name}).json()
    template_id, build_id = build["templateID"], build["buildID"]
    link = ramet.http("GET", f"/templates/{name}/files/{FILES}").json()["url"].removeprefix(ramet.url)
    assert ramet.http("PUT", link, content=b"private").is_success
    names = (name, f"default/{name}", template_id, f"{template_id}:default", f"{name}:{build_id}")
    run = f"/ramet/v1/runs/{name}"
    assert ramet.http("PUT", run).is_success and ramet.http("POST", f"{run}/checkpoints/{name}").is_success
    owned = (
        run,
        f"{run}/checkpoints",
        f"/sandboxes/{sandbox_id}",
        f"/templates/{name}",
        f"/templates/{name}/tags",
        "/snapshots",
    )
    before = [ramet.http("GET", path).json() for path in owned]

    # Routes that name something in their path. The answer must be the one for what does not exist.
    unnamed, decoys = set(), {real: new_id() for real in (name, sandbox_id, template_id, build_id)}

    def disguised(text):
        return re.sub("|".join(decoys), lambda found: decoys[found[0]], text)

    for method, route in operations(ramet):
        if route.startswith("/admin/"):
            continue
        if not re.search("{(?!key})", route) or (method, route) == ("PUT", "/ramet/v1/runs/{run}"):
            unnamed.add(f"{method} {route}")
            continue
        body = None if method == "GET" else next((b for end, b in BODIES.items() if route.endswith(end)), {})
        values = {"sandbox_id": sandbox_id, "build_id": build_id, "key": FILES, "run": name, "checkpoint": name}
        paths = [route.format(name=each, template=each, **values) for each in names]
        assert method != "GET" or ramet.http(method, paths[0]).is_success, route
        for path in set(paths):
            real, absent = other(method, path, json=body), other(method, disguised(path), json=body)
            assert (real.status_code, disguised(real.text)) == (404, absent.text), (method, path)

    # The others, each of which has to be named here.
    def ask(operation, query="", body=None):
        unnamed.discard(operation)
        method, path = operation.split()
        return other(method, path.format(key=FILES, run=name) + query, json=body)

    for path in ("/sandboxes", "/v2/sandboxes", "/snapshots", "/templates", "/v2/templates"):
        assert ramet.http("GET", path).json()
        for query in ("", f"?template={template_id}&name={template_id}", f"?sandboxID={sandbox_id}"):
            assert ask(f"GET {path}", query).json() == []
    for path in ("sandboxes", "snapshots", "runs", "builds"):
        assert ramet.http("GET", f"/ramet/v1/{path}").json()
        assert ask(f"GET /ramet/v1/{path}").json() == []
    assert ask("GET /ramet/v1/events").json()["events"] == []
    assert ask("GET /ramet/v1/events/export", f"?sandbox={sandbox_id}").text == ""
    assert not any(ask("GET /ramet/v1/overview").json()["latencies"].values())
    assert ask("PUT /ramet/v1/runs/{run}", body={"max_sandboxes": 0}).is_success
    assert [each["names"] for each in ask("GET /default-templates").json()] == [["base"]]
    own_metrics = f"/sandboxes/metrics?sandbox_ids={sandbox_id}"
    eventually(lambda: ramet.http("GET", own_metrics).json()["sandboxes"], "the sandbox's first metrics")
    assert ask("GET /sandboxes/metrics", f"?sandbox_ids={sandbox_id}").json() == {"sandboxes": {}}
    assert ask(f"POST {IMPORTS_PATH}/status", body={"build_ids": [build_id]}).json() == []
    assert ask(f"DELETE {IMPORTS_PATH}").json() == {"count": 0}
    assert ask("GET /ramet/uploads/{key}").json()["present"] is False
    (own,) = ramet.http("POST", PREFETCHES_PATH, json={"templates": [name]}).json()
    assert (own["hosts"], own["error"]) == (1, None)
    real, absent = (
        ask(f"POST {PREFETCHES_PATH}", body={"templates": each}) for each in (names, list(map(disguised, names)))
    )
    assert disguised(real.text) == absent.text and {each["hosts"] for each in real.json()} == {0}
    for each in names:
        for operation, body in {
            "POST /sandboxes": {"templateID": each},
            "POST /v2/sandboxes": {"templateID": each},
            "POST /templates/tags": {"target": each, "tags": ["taken"]},
            "DELETE /templates/tags": {"name": each, "tags": ["default"]},
        }.items():
            assert ask(operation, body=body).status_code == 404, (operation, each)
    for operation in ("POST /v2/templates", "POST /v3/templates"):
        assert ask(operation, body={"name": f"default/{name}"}).status_code == 400
        for same in (name, template_id):
            own = ask(operation, body={"name": same, "teamID": "default"}).json()
            assert own["templateID"] != template_id
            path = f"/templates/{own['templateID']}/builds"
            assert other("GET", f"{path}/{build_id}/logs").status_code == 404
            other("POST", f"/v2{path}/{own['buildID']}", json={"fromTemplate": f"default/{name}"})
            assert other("GET", f"{path}/{own['buildID']}/status").json()["status"] == "error"
            assert other("DELETE", f"/templates/{same}").status_code == 204
    entry = {"image": f"archive:{FILES}", "name": f"default/{name}"}
    assert "another team" in ask(f"POST {IMPORTS_PATH}", body={"entries": [entry]}).text
    assert unnamed == {"GET /health"}

    # Traffic goes by the sandbox's own token, for which no API key stands in.
    traffic = {"X-API-KEY": team[1], "E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": "49983"}
    assert ramet.http("GET", "/files?path=/etc/hostname", traffic).status_code == 401
    assert [ramet.http("GET", path).json() for path in owned] == before
    assert ramet.http("DELETE", f"/templates/{name}").status_code == 204


@pytest.mark.slow
def test_quotas_refuse_creates_forks_resumes_pauses_and_snapshots(ramet, admin, team):
    team_id, key = team
    assert admin("PATCH", f"/{team_id}/quotas", json={"max_sandboxs": 1}).status_code == 400
    admin("PATCH", f"/{team_id}/quotas", json={"max_sandboxes": 1, "max_snapshots": 1})

    def refused(call, what):
        with pytest.raises(RateLimitException, match=f"quota is 1 {what}.*quota_exceeded"):
            call()

    with Sandbox.create(api_key=key) as first:
        refused(lambda: Sandbox.create(api_key=key), "running")
        refused(lambda: first.fork(count=1), "running")
        first.pause()
        with Sandbox.create(api_key=key) as second:
            refused(first.connect, "running")
            refused(second.pause, "snapshots")
            refused(second.create_snapshot, "snapshots")
            usage = admin("GET", f"/{team_id}").json()["usage"]
            assert usage == {"sandboxes": 1, "memory_mb": 512, "cpu_count": 1, "snapshots": 1}
        assert first.connect().commands.run("echo ok").stdout == "ok\n"
        for _ in range(2):  # The second takes the place of the first.
            first.create_snapshot(name="only")
    assert Sandbox.delete_snapshot("only", api_key=key)


def test_a_single_host_that_is_cordoned_starts_nothing(ramet, admin):
    header = {keys.ADMIN_HEADER: (ramet.home / "admin-key").read_text().strip()}
    ramet.http("POST", f"{HOSTS_PATH}/local/cordon", header).raise_for_status()
    try:
        assert ramet.http("POST", "/v2/sandboxes", json={}).json()["error_code"] == "no_usable_host"
    finally:
        ramet.http("POST", f"{HOSTS_PATH}/local/uncordon", header).raise_for_status()
    assert Sandbox.create().is_running()


@pytest.mark.slow
def test_the_operators_commands(ramet):
    def run(*arguments, status=0):
        done = ramet.cli("teams", *arguments)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout.strip()

    def works(key):
        return ramet.http("GET", "/v2/sandboxes", {"X-API-KEY": key}).is_success

    name = new_id("t")
    first = json.loads(run("create", name, "--sandboxes", "3", "--cpus", "8", "--json"))
    assert "exists already" in run("create", name, status=1)
    assert re.search(rf"{name} +0 +0 of 2048 +0 of 8 +0$", run("quota", name, "--sandboxes=none", "--memory-mb=2048"))
    assert {"default", name} <= {line.split()[0] for line in run("list").splitlines()}
    second, third = run("keys", "create", name, "--name", "ci"), run("keys", "rotate", name, first["id"])
    listed = run("keys", "list", name)
    assert "works until" in listed and not any(key in listed for key in (first["key"], second, third))
    assert works(first["key"]) and works(second) and works(third)
    run("keys", "revoke", name, first["id"])
    assert not works(first["key"]) and works(third)
    assert not any(key in ramet.output() for key in (first["key"], second, third))
