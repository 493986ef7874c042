import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostagent.audit.commands import Excerpt
from hostagent.audit.redaction import Secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("make test -j4 DEBUG=1 # x == 2", "make test -j4 DEBUG=*** # x == 2"),
        ("export A='two words'; ls", "export A=***; ls"),
        ('{"api_key": "abc"}', '{"api_key": ***}'),
        ("login\0--token\0abc\0next", "login\0--token\0***\0next"),
        ("curl -H 'Authorization: Bearer abcdefgh12'", "curl -H 'Authorization: Bearer ***'"),
        ("git clone https://me:pw@host/repo", "git clone https://me:***@host/repo"),
        ("key e2b_" + "0" * 40 + " ok", "key *** ok"),
        ("a\n-----BEGIN RSA PRIVATE KEY-----\nxyz\n-----END RSA PRIVATE KEY-----\nb", "a\n***\nb"),
        ("swordfishcake, and sandbox abcdef is true", "${ONE}, and sandbox abcdef is true"),
    ],
)
def test_what_looks_like_a_secret_is_hidden_and_the_rest_is_kept(text, shown):
    envs = {"ONE": "swordfish", "TWO": "fishcake", "E2B_SANDBOX_ID": "abcdef", "E2B_SANDBOX": "true", "SHORT": "a"}
    assert Secrets().redactor(envs, {}).text(text, 1000) == shown


@given(
    size=st.integers(4, 3000),
    gaps=st.lists(st.integers(0, 3000), min_size=2, max_size=4),
    chunk=st.integers(1, 5000),
    seed=st.integers(),
)
def test_no_cut_and_no_chunk_lets_part_of_a_value_through(size, gaps, chunk, seed):
    secret = "".join(random.Random(seed).choices("qwxz", k=size))
    data, excerpt = secret.join("-" * gap for gap in gaps).encode(), Excerpt(2048)
    for start in range(0, len(data), chunk):
        excerpt.add(data[start : start + chunk])
    shown = excerpt.text(Secrets().redactor({"S": secret}, {}))
    assert not set(shown) & set("qwxz")
    assert shown.startswith("-" * min(gaps[0], 1024))
    assert shown.endswith("-" * min(gaps[-1], 1024))
