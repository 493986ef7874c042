"""Joining a cluster, and who may then speak to whom. All of it is real but for what the agents serve."""

import asyncio
import ssl
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from starlette.responses import Response

from controlplane.db import hosts
from controlplane.fleet.authority import load_or_make
from hostagent.identity import advertised, load_identity
from ramet import join_wire, service
from ramet.cli.hostagent import _access
from ramet.cluster_tls import key_from_pem, mutual_context
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.join_wire import JOIN_PATH, PROOF_HEADER, SIGNATURE_HEADER, JoinRequest
from ramet.remote_agent import NotSent
from tests.standins import Cluster, listening, until


@pytest.fixture
async def cluster(tmp_path, postgres):
    async with Cluster(tmp_path, postgres.new_database()) as cluster:
        yield cluster


async def ping(port, tls):
    """The first line of the answer, and the certificate that it came under."""
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
    except OSError:
        return b"", None
    try:
        certificate = tls and writer.get_extra_info("ssl_object").getpeercert(True)
        writer.write(b"GET /agent/v1/ping HTTP/1.1\r\nhost: agent\r\n\r\n")
        return await reader.readline(), certificate
    except OSError:
        return b"", None
    finally:
        writer.transport.abort()


async def calling_context(plane):
    tls = (await plane.database.run(load_or_make)).calling_context()
    tls.check_hostname = False
    return tls


async def test_an_agent_answers_control_planes_and_nobody_else(cluster):
    plane = await cluster.replica()
    one, two = await cluster.host("one"), await cluster.host("two")
    assert b" 204 " in (await ping(one.port, await calling_context(plane)))[0]

    identity = load_identity(cluster.settings("two"))
    granted = identity.granted
    as_host = mutual_context(granted.authority, granted.certificate, key_from_pem(identity.key), serves=False)
    as_nobody = ssl.create_default_context(cadata=granted.authority)
    as_host.check_hostname = as_nobody.check_hostname = False
    for tls in (as_host, as_nobody, None):
        assert b"HTTP" not in (await ping(one.port, tls))[0]

    await plane.database.run(hosts.set_address, "one", "127.0.0.1", two.port)
    await until(lambda: "one" in plane.fleet.hosts and plane.fleet.host("one")._agent._port == two.port)
    with pytest.raises(NotSent, match="did not prove that it is that host"):
        await plane.fleet.host("one").report()


async def test_a_join_needs_the_token_on_both_sides_and_an_id_stays_with_its_key(cluster):
    plane = await cluster.replica()
    with pytest.raises(SetupError, match="join token is wrong"):
        await cluster.membership("one", token="x" * 32).tls()
    await cluster.membership("one").tls()
    with pytest.raises(SetupError, match="ramet host remove one"):
        await cluster.membership("one", home="other").tls()
    with pytest.raises(SetupError, match="is the home of host one"):
        cluster.membership("renamed", home="one")
    await plane.database.run(hosts.remove, "one")
    await cluster.membership("one", home="other").tls()

    heard = []

    async def no_control_plane(scope, receive, send):
        heard.append(repr((scope["headers"], await receive())))
        echoed = {PROOF_HEADER: dict(scope["headers"])[PROOF_HEADER.encode()].decode()}
        await Response('{"certificate": "", "authority": ""}', headers=echoed)(scope, receive, send)

    with service.bind("127.0.0.1", 0, "") as listener:
        async with listening(no_control_plane, listener):
            with pytest.raises(SetupError, match="did not prove"):
                await cluster.membership("two", join_url=f"http://127.0.0.1:{listener.getsockname()[1]}").tls()
    assert heard and cluster.token not in heard[0] and "PRIVATE" not in heard[0]


async def test_a_join_that_is_stale_unsigned_or_malformed_changes_nothing(cluster):
    plane, key = await cluster.replica(), Ed25519PrivateKey.generate()

    async def join(signer=key, **changes):
        fields = {"host_id": "one", "address": "127.0.0.1", "port": 1, "at": int(time.time()), "nonce": ""} | changes
        request = JoinRequest.model_construct(public_key=key.public_key().public_bytes_raw().hex(), **fields)
        body = request.model_dump_json().encode()
        headers = {
            PROOF_HEADER: join_wire.request_proof(cluster.token, body),
            SIGNATURE_HEADER: signer.sign(body).hex(),
        }
        return (await plane.http.post(JOIN_PATH, content=body, headers=headers)).json()["message"]

    assert "NTP" in await join(at=int(time.time()) - 3600)
    assert "not signed" in await join(Ed25519PrivateKey.generate())
    assert "an IP address or a host name" in await join(address="localhost/path")
    assert "like a host name" in await join(host_id="../one")
    assert await plane.database.read(hosts.every) == []


async def test_an_agent_waits_for_a_control_plane_once_and_never_again(cluster):
    listener = service.bind("127.0.0.1", 0, "")
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    joining = asyncio.create_task(cluster.host("one", join_url=url))
    assert not (await asyncio.wait([joining], timeout=0.5))[0]
    plane = await cluster.replica(listener)
    await (await joining).stop()
    tls = await calling_context(plane)
    await plane.stop()
    restarted = await cluster.host("one", join_url=url)
    assert b" 204 " in (await ping(restarted.port, tls))[0]


@pytest.mark.slow
async def test_a_host_serves_on_past_the_end_of_its_first_certificate(cluster):
    plane = await cluster.replica(host_certificate_days=6 / 86400)
    host, tls = await cluster.host("one"), await calling_context(plane)
    first = x509.load_der_x509_certificate((await ping(host.port, tls))[1])
    await until(lambda: time.time() > first.not_valid_after_utc.timestamp() + 1)
    assert b" 204 " in (await ping(host.port, tls))[0]


def test_an_agent_that_cannot_be_in_a_cluster_is_told_why(tmp_path):
    with pytest.raises(SetupError, match="RAMET_S3_URL or RAMET_SHARED_DIR"):
        _access(Settings(home=tmp_path, join_url="http://127.0.0.1:1"))
    assert advertised(Settings(agent_address="[::1]:9")) == ("::1", 9)
    assert advertised(Settings(agent_address="Node-1.example")) == ("node-1.example", 4748)
    for bad in ({"agent_bind": "0.0.0.0"}, *({"agent_address": text} for text in ("a:b", "a:0", "a:1/b", "12345"))):
        with pytest.raises(SetupError, match="RAMET_AGENT_ADDRESS"):
            advertised(Settings(**bad))
