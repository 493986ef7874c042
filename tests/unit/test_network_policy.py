import contextlib
import ssl

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from hostagent.network.greetings import HttpGreeting, TlsGreeting
from hostagent.network.messages import MAX_BYTES, Request
from ramet.network_policy import ALL_TRAFFIC, MAX_CHARACTERS, MAX_ENTRIES, NetworkPolicy, Verdicts


def only(*allowed):
    return NetworkPolicy(allow_out=allowed, deny_out=(ALL_TRAFFIC,))


@pytest.mark.parametrize(
    "entry",
    [
        "",
        "0.0.0.0",
        "1.2.3",
        "1.2.3.256",
        "1.2.3.4/33",
        "1.2.3.4 }",
        "a.example\n",
        "a.example:443",
        "a.*.example",
        "*.",
        "**.example",
        "a..example",
        "fe80::1%x",
        "bücher.example",
        "a" * 64,
    ],
)
def test_a_malformed_entry_is_refused(entry):
    with pytest.raises(ValidationError, match="invalid allowed address"):
        only(entry)


@given(st.text("0129af.:/*-", max_size=12) | st.ip_addresses().map(str))
def test_an_entry_is_refused_or_means_one_thing(entry):
    try:
        verdicts = Verdicts(only(entry))
    except ValidationError:
        return
    assert len(verdicts.allowed) + len(verdicts.domains) + (":" in entry) == 1


def test_a_star_matches_every_name_and_no_address():
    verdicts = Verdicts(only("*"))
    assert [verdicts.permits_name(name) for name in ("a", "a.b.example", "192.0.2.1", "")] == [True, True, False, False]


def test_the_largest_policy_fits_in_one_message_to_the_helper():
    names = ["a" * (MAX_CHARACTERS // MAX_ENTRIES - len(ALL_TRAFFIC))] * MAX_ENTRIES
    largest = NetworkPolicy(allow_out=names, deny_out=[ALL_TRAFFIC] * MAX_ENTRIES)
    assert len(Request(serial=1, action="enforce", policy=largest).model_dump_json()) < MAX_BYTES
    with pytest.raises(ValidationError, match="characters in all"):
        NetworkPolicy(allow_out=[f"{name}.a" for name in names], deny_out=largest.deny_out)


def test_a_name_is_read_from_a_greeting_that_comes_byte_by_byte():
    sent = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a.example")
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    request = b"GET / HTTP/1.1\r\nX-Host: b.example\r\nhOST: a.example:80\r\n\r\n"
    for parser, greeting in ((TlsGreeting(), sent.read()), (HttpGreeting(), request)):
        assert [parser.feed(bytes([byte])) for byte in greeting] == [None] * (len(greeting) - 1) + ["a.example"]


def test_a_request_with_two_hosts_names_none():
    assert HttpGreeting().feed(b"GET / HTTP/1.1\r\nHost: a.example\r\nHost: b.example\r\n\r\n") == ""
