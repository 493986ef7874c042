"""Traffic to a sandbox's ports, and resuming on traffic: under `ramet up`, and with two services."""

import hashlib
import json
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import trustme
from e2b import Sandbox, SandboxState
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from ramet.blame import Blame, blame_of
from ramet.traffic_wire import TUNNEL_PREFIX
from ramet.wire import AGENT_PREFIX, AGENT_TOKEN_HEADER
from tests.e2e.conftest import point_sdk_at, remove_everything
from tests.e2e.helpers import fork, out
from tests.installed import ON_HOST
from tests.resolver import resolve_localhost
from tests.server import Services, eventually

MIB = 1 << 20
CONNECTIONS = 12
WAKES = {"on_timeout": "pause", "auto_resume": True}
web = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_connections=None))


@contextmanager
def two_services(directory):
    services = Services(directory, {"max_port_connections": CONNECTIONS})
    try:
        services.start().plane.agent = services.agent
        yield services.plane
    finally:
        services.close()
        shutil.rmtree(directory)


@pytest.fixture(scope="module", params=["together", "apart"])
def server(request, tmp_path_factory):
    with ExitStack() as stack:
        if request.param == "together":
            server = request.getfixturevalue("shared_server")
        elif ON_HOST:
            pytest.skip("an onboarded host has one Ramet, which is already two services")
        else:
            request.getfixturevalue("base_image")
            server = stack.enter_context(two_services(tmp_path_factory.mktemp("gateway")))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        point_sdk_at(server, patch)
        resolve_localhost(patch)
        stack.callback(remove_everything)
        yield server


@pytest.fixture(scope="module")
def serving(server):
    sandbox = Sandbox.create(timeout=3000)
    sandbox.files.write("server.py", Path(__file__).with_name("port_server.py").read_text())
    sandbox.files.write("server.pem", trustme.CA().issue_cert("guest.test").private_key_and_cert_chain_pem.bytes())
    process = sandbox.commands.run("exec python3 -S server.py", background=True, timeout=0)
    assert next(iter(process))[0].startswith("ready")
    process.disconnect()
    return sandbox


@pytest.fixture(scope="module")
def template(serving):
    """Its sandboxes start with the servers running."""
    return serving.create_snapshot().snapshot_id


def url(sandbox, path="/", port=8000, scheme="http"):
    return f"{scheme}://{sandbox.get_host(port)}{path}"


def routed(sandbox, port=8000):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def verdict(response):
    return response.status_code, *blame_of(response.json()["message"])


def state(sandbox, name):
    return web.get(url(sandbox, "/state")).json()[name]


def at_a_standstill(measure):
    seen = [None]

    def is_still():
        time.sleep(0.3)
        seen.append(measure())
        return seen[-1] and seen[-1] == seen[-2]

    eventually(is_still, "the sender to be held up")
    return seen[-1]


def raw_request(server, sandbox, line, *headers):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    client.sendall("\r\n".join([f"{line} HTTP/1.1", f"Host: {sandbox.get_host(8000)}", *headers, "", ""]).encode())
    return client


def read_until(client, wanted):
    data = b""
    while wanted not in data:
        data += (more := client.recv(65536))
        assert more, data
    return data


def test_a_request_arrives_as_it_was_sent_by_host_name_or_by_header(server, serving):
    data, target = os.urandom(2 * MIB), "/a%2Fb//c?x=1&y=%20"
    by_name = web.put(url(serving, target), content=data, headers={"X-Own": "1", "E2b-Sandbox-Id": "another"})
    by_header = web.put(server.url + target, content=iter([data[:5], data[5:]]), headers=routed(serving))
    h2c = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}  # As Java's client sends.
    for response in (by_name, by_header, web.put(url(serving, target), content=data, headers=h2c)):
        seen = response.json()
        assert (seen["method"], seen["target"], seen["md5"]) == ("PUT", target, hashlib.md5(data).hexdigest())
        assert dict(seen["headers"])["Host"] == serving.get_host(8000)
        assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
        assert [len(response.headers.get_list(name)) for name in ("date", "server")] == [1, 1]
    assert ["X-Own", "1"] in by_name.json()["headers"]
    assert [web.get(url(serving, port=port)).status_code for port in (8001, 8002)] == [200, 200]
    head = web.head(url(serving))
    assert (head.content, int(head.headers["content-length"]) > 0) == (b"", True)
    assert web.get(url(serving, "/unchanged")).status_code == 304
    assert web.post(url(serving, "/refuse"), content=data).json() == "too large"


def test_the_guest_sees_nothing_of_ours_and_a_client_reaches_nothing_of_the_agents(server, serving):
    forged = {AGENT_TOKEN_HEADER: "x", "Ramet-Absent": "true", "X-Forwarded-Host": "x", "Connection": "x-hop"}
    forged |= {"X-Hop": "1", "X-Access-Token": serving._envd_access_token, "E2b-Traffic-Access-Token": "x"}
    seen = web.get(f"{server.url}{AGENT_PREFIX}/report", headers=routed(serving) | forged).json()
    assert seen["target"] == f"{AGENT_PREFIX}/report"
    ordinary = {"Host", "Accept", "Accept-Encoding", "User-Agent", "Connection", "Cookie"}
    assert {name: value for name, value in seen["headers"] if name not in ordinary} == {
        "X-Forwarded-Host": serving.get_host(8000),
        "X-Forwarded-Proto": "http",
        "X-Forwarded-For": "127.0.0.1",
    }
    assert ["X-Access-Token", "its own"] in web.get(url(serving), headers={"X-Access-Token": "its own"}).json()[
        "headers"
    ]
    proxied = web.get(url(serving), headers={"X-Forwarded-Proto": "https", "X-Forwarded-For": "192.0.2.7"}).json()
    assert dict(proxied["headers"]).items() >= {"X-Forwarded-Proto": "https", "X-Forwarded-For": "192.0.2.7"}.items()
    tunnel = f"{TUNNEL_PREFIX}{serving.sandbox_id}/8000?loopback=true&half_close=true"
    for method, path in (("GET", f"{AGENT_PREFIX}/report"), ("POST", tunnel)):
        assert web.request(method, server.url + path, headers=forged).status_code == 404
        assert web.request(method, url(serving, path, 49983)).status_code == 401
        assert web.request(method, url(serving, path, 49983), headers=forged).status_code == 501


def test_running_code_in_the_interpreter_needs_the_access_token(server, serving):
    for path in ("/execute", "/%65xecute?x"):
        assert web.post(url(serving, path, 49999)).status_code == 401
    headers = routed(serving, 49999) | {"X-Access-Token": serving._envd_access_token}
    assert web.post(f"{server.url}/execute", headers=headers).json()["target"] == "/execute"


def test_both_directions_stream_and_a_client_that_leaves_is_noticed(server, serving):
    with web.stream("GET", url(serving, "/events")) as events:
        lines = filter(None, events.iter_lines())
        assert next(lines) == "data: first"  # The server sends no more until it is told to.
        web.post(url(serving, "/go"))
        assert list(lines) == ["data: second"]
    with raw_request(server, serving, "POST /echo", "Transfer-Encoding: chunked") as client:
        for word in (b"one", b"two"):
            client.sendall(b"3\r\n%s\r\n" % word)
            read_until(client, word)
    before = state(serving, "hung_up")
    with web.stream("GET", url(serving, "/hold")) as held:
        assert next(held.iter_lines()) == "held"
    eventually(lambda: state(serving, "hung_up") == before + 1)


def test_a_side_that_does_not_read_holds_the_other_up(server, serving):
    """All that gets through fits in the sockets' buffers, of which there are up to three pairs."""
    with raw_request(server, serving, "GET /flood") as client:
        stalled_at = at_a_standstill(lambda: state(serving, "flooded"))
        assert stalled_at < 40 * MIB
        while state(serving, "flooded") == stalled_at:
            client.recv(MIB)
    with raw_request(server, serving, "POST /deaf", f"Content-Length: {1 << 40}") as client:
        client.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(80):
                client.sendall(bytes(MIB))
        web.post(url(serving, "/go"))
        client.settimeout(60)
        read_until(client, b"port_failed")


def test_a_websocket_passes_untouched(server, serving):
    with connect(url(serving, "/socket", 8001, "ws"), subprotocols=["a", "b"], max_size=None, proxy=None) as ws:
        assert (ws.subprotocol, ws.recv()) == ("b", "hello")
        for message in ("text", os.urandom(2 * MIB)):
            ws.send(message)
            assert ws.recv() == message
        fork(serving)[0].kill()
        ws.send("after a fork")
        assert ws.recv() == "after a fork"
        ws.close(4000, "done")
        assert (ws.close_code, ws.close_reason) == (4000, "done")
    by_header = server.url.replace("http", "ws") + "/socket"
    with connect(by_header, additional_headers=routed(serving), proxy=None) as ws:
        assert ws.recv() == "hello"
        ws.send("last: goodbye")
        ws.socket.shutdown(socket.SHUT_RDWR)
    eventually(lambda: state(serving, "last_words") == "last: goodbye")
    for address, status, words in (
        (url(serving, "/refuse", scheme="ws"), 413, b"too large"),
        (url(serving, port=9, scheme="ws"), 502, b"port is not open"),
        (by_header, 404, b"no route"),
    ):
        with pytest.raises(InvalidStatus) as refused:
            connect(address, proxy=None)
        assert (refused.value.response.status_code, words in refused.value.response.body) == (status, True)


def test_what_goes_wrong_gets_e2bs_status_and_says_whose_fault_it_is(server, serving):
    closed = web.get(url(serving, port=9))
    assert verdict(closed) == (502, Blame.WORKLOAD, "port_not_open")
    assert closed.json()["message"].startswith("The sandbox is running but port is not open")
    assert closed.json().items() >= {"code": 502, "sandboxId": serving.sandbox_id, "port": 9}.items()
    for path in ("/silent", "/garbage", "/status"):
        assert verdict(web.get(url(serving, path))) == (502, Blame.WORKLOAD, "port_failed")
    with pytest.raises(httpx.RemoteProtocolError):
        web.get(url(serving, "/short"))
    for port in (8000, 49983):
        missing = web.get(server.url, headers={"E2b-Sandbox-Id": "nobody", "E2b-Sandbox-Port": str(port)})
        assert verdict(missing) == (502, Blame.UNKNOWN, "sandbox_gone")
        assert missing.json()["message"].startswith("The sandbox was not found")
    for bad in (routed(serving, 0), routed(serving, "x"), {"E2b-Sandbox-Id": "../x"}, {"Host": "65536-a.localhost"}):
        assert verdict(web.get(server.url, headers=bad)) == (400, Blame.WORKLOAD, "invalid_request")
    assert web.get(f"{server.url}/health", headers={"Host": "10-0-0-1.example.com"}).status_code == 204
    assert web.get(f"{server.url}/health", headers={"Cookie": "x" * 120_000}).status_code == 204
    assert "RAMET_MAX_HEADER_KB" in web.get(url(serving), headers={"Cookie": "x" * 132_000}).json()["message"]


def test_the_options_of_a_private_sandbox_hold_and_its_end_cuts_streams(template):
    network = {"allow_public_traffic": False, "expose_localhost_ports": False, "https_ports": [8443, 8000]}
    sandbox = Sandbox.create(template, network=network | {"mask_request_host": "app.test:${PORT}"})
    token = {"E2b-Traffic-Access-Token": sandbox.traffic_access_token}
    for headers in ({}, {"E2b-Traffic-Access-Token": "wrong"}):
        assert verdict(web.get(url(sandbox, port=8443), headers=headers)) == (403, Blame.WORKLOAD, "traffic_forbidden")
    data = os.urandom(MIB // 4)
    seen = web.post(url(sandbox, port=8443), headers=token, content=data).json()
    assert (dict(seen["headers"])["Host"], seen["md5"]) == ("app.test:8443", hashlib.md5(data).hexdigest())
    assert sandbox.traffic_access_token not in json.dumps(seen)
    assert "speaks no TLS" in web.get(url(sandbox), headers=token).json()["message"]
    assert "port is not open" in web.get(url(sandbox, port=8001), headers=token).json()["message"]
    with (
        web.stream("GET", url(sandbox, "/hold", 8443), headers=token) as held,
        connect(url(sandbox, "/socket", 8443, "ws"), additional_headers=token, proxy=None) as ws,
    ):
        assert ws.recv() == "hello"
        sandbox.pause()
        with pytest.raises(httpx.RemoteProtocolError):
            held.read()
        with pytest.raises(ConnectionClosedError):
            ws.recv()
    for end, code in ((lambda: None, "sandbox_paused"), (sandbox.kill, "sandbox_killed")):
        end()
        for port in (8443, 49983):
            assert verdict(web.get(url(sandbox, port=port), headers=token)) == (502, Blame.WORKLOAD, code)


def test_traffic_resumes_a_sandbox_only_for_those_who_may_enter_and_loses_no_body(template):
    sandbox = Sandbox.create(template, lifecycle=WAKES, network={"allow_public_traffic": False})
    token, data = {"E2b-Traffic-Access-Token": sandbox.traffic_access_token}, os.urandom(2 * MIB)
    digest = hashlib.md5(data).hexdigest()
    sandbox.pause()
    assert not sandbox.is_running()
    assert web.get(url(sandbox)).status_code == 403
    assert web.get(url(sandbox, "/files?path=x", 49983), headers={"X-Access-Token": "wrong"}).status_code == 401
    assert web.get(sandbox.download_url("x").replace("path=x", "path=y")).status_code == 401
    assert web.get(sandbox.download_url("x", use_signature_expiration=-9)).status_code == 401
    assert sandbox.get_info().state == SandboxState.PAUSED
    with ThreadPoolExecutor(3) as pool:
        posted = pool.submit(web.post, url(sandbox), headers=token, content=data)
        written = pool.submit(sandbox.files.write, "by-token", data)
        signed = pool.submit(web.post, sandbox.upload_url("by-signature"), files={"file": data})
        assert (posted.result().json()["md5"], signed.result().status_code) == (digest, 200)
        written.result()
    assert out(sandbox, "md5sum by-token by-signature").split()[::2] == [digest] * 2
    sandbox.pause()
    assert web.get(sandbox.download_url("by-token")).content == data
    sandbox.kill()


def test_a_request_in_the_middle_of_a_pause_waits_for_it_and_resumes_the_sandbox(server, template):
    if not (agent := getattr(server, "agent", None)):
        pytest.skip("only an agent of its own shows when a pause has begun")
    sandbox, data = Sandbox.create(template, lifecycle=WAKES), os.urandom(MIB)
    report = f"http://127.0.0.1:{agent.port}{AGENT_PREFIX}/report"
    token = {AGENT_TOKEN_HEADER: agent.settings["agent_token_file"].read_text()}
    (vm := agent.vms()[-1]).suspend()  # So that the pause cannot end yet.
    with ThreadPoolExecutor(4) as pool:
        try:
            paused = pool.submit(sandbox.pause)
            eventually(lambda: web.get(report, headers=token).json()["busy"] == [sandbox.sandbox_id])
            posted = pool.submit(web.post, url(sandbox), content=data)
            written = pool.submit(sandbox.files.write, "file", data)
            ran = pool.submit(out, sandbox, "echo once >>log; cat log")
            time.sleep(0.5)  # Were they to come later, they would only find it paused.
        finally:
            vm.resume()
        assert (paused.result(), ran.result()) == (True, "once")
        assert posted.result().json()["md5"] == hashlib.md5(data).hexdigest()
        assert sandbox.files.read(written.result().path, format="bytes") == data
    sandbox.kill()


def test_connections_past_the_limit_are_refused_by_name(server, serving):
    if "max_port_connections" not in getattr(server, "settings", {}):
        pytest.skip("it needs a Ramet with a low limit")
    with ExitStack() as stack:
        for _ in range(CONNECTIONS):
            assert stack.enter_context(web.stream("GET", url(serving, "/hold"))).status_code == 200
        refused = web.get(url(serving))
        assert (refused.status_code, "RAMET_MAX_PORT_CONNECTIONS" in refused.text) == (429, True)
        assert out(serving, "echo unaffected") == "unaffected"
    eventually(lambda: web.get(url(serving)).status_code == 200)


def test_browsers_may_call_the_api_and_the_sandbox_protocol_and_ports_answer_for_themselves(server, serving):
    origin = {"Origin": "https://app.test"}
    asking = origin | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-access-token"}
    for address in (f"{server.url}/sandboxes", url(serving, "/process.Process/List", 49983)):
        assert web.options(address, headers=asking).headers["access-control-allow-headers"] == "x-access-token"
        refused = web.post(address, headers=origin, json={"templateID": "base"})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "*")
    own = web.options(url(serving), headers=asking)
    assert (own.json()["method"], "access-control-allow-origin" in own.headers) == ("OPTIONS", False)
