"""A domain, its certificate and a proxy in front. tests/clients runs the SDKs over them."""

import socket

import pytest

from ramet import home
from ramet.certificates import server_context
from ramet.config import Settings, load_settings
from ramet.errors import SetupError
from tests.resolver import resolve_localhost
from tests.server import DOMAIN, Authority, Services


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def test_a_renewed_certificate_is_served_and_half_of_one_is_not(authority, tmp_path, monkeypatch):
    resolve_localhost(monkeypatch)
    plane = Services(tmp_path, authority.settings).plane

    def serial():
        with (
            socket.create_connection(("127.0.0.1", plane.port)) as plain,
            authority.context().wrap_socket(plain, server_hostname=f"8000-any.{DOMAIN}") as secured,
        ):
            return secured.getpeercert()["serialNumber"]

    try:
        plane.start()
        assert plane.variables.keys() == {"E2B_API_KEY", "E2B_DOMAIN"}
        assert plane.variables["E2B_DOMAIN"] == f"{DOMAIN}:{plane.port}"
        assert plane.http("GET", "/v2/sandboxes", verify=authority.context()).json() == []
        first, old_key = serial(), authority.key_file.read_bytes()
        authority.issue()
        new_key = authority.key_file.read_bytes()
        authority.key_file.write_bytes(old_key)
        assert serial() == serial() == first
        assert plane.output().count("is not that of the certificate") == 1
        authority.key_file.write_bytes(new_key)
        assert serial() != first
    finally:
        plane.close()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"domain": None}, "needs all three"),
        ({"tls_key_file": None}, "needs all three"),
        ({"tls_key_file": "/no/such/key"}, "Cannot read RAMET_TLS_KEY_FILE"),
        ({"tls_cert_file": __file__}, "must hold a PEM certificate chain"),
    ],
)
def test_a_fault_in_the_tls_settings_is_named(authority, change, words):
    with pytest.raises(SetupError, match=words):
        server_context(Settings(**authority.settings | change))


@pytest.mark.parametrize(
    ("name", "value"),
    [("DOMAIN", bad) for bad in ("https://a.test", "*.a.test", "10.0.0.1", "a.test:70000", "a..test")]
    + [("TRUSTED_PROXIES", "proxy.test")],
)
def test_a_malformed_name_is_refused(monkeypatch, name, value):
    monkeypatch.setenv(f"RAMET_{name}", value)
    with pytest.raises(SetupError, match=f"RAMET_{name}="):
        load_settings()


@pytest.mark.parametrize(
    ("domain", "own_tls", "port", "for_clients"),
    [
        ("A.test", True, 443, "a.test"),
        ("a.test", True, 8443, "a.test:8443"),
        ("a.test:443", True, 8443, "a.test"),
        ("a.test", False, 4747, "a.test"),
        ("a.test:8443", False, 4747, "a.test:8443"),
    ],
)
def test_clients_are_told_the_port_that_they_must_use(tmp_path, domain, own_tls, port, for_clients):
    settings = Settings(home=tmp_path, domain=domain, port=port, tls_cert_file="cert" if own_tls else None)
    assert home.client_environment(settings)["E2B_DOMAIN"] == for_clients
