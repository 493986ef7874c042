"""What `ramet templates` reads before it calls the API: the list, Docker's config, and where to go."""

import base64
import json

import pytest

from ramet.cli import docker_logins, image_list
from ramet.cli.api_client import ApiClient
from ramet.config import Settings
from ramet.errors import InvalidRequest, SetupError

DIGEST = "sha256:" + "ab" * 32
EXPECTED = [("docker.io/library/python:3.12", None), (f"ghcr.io/team/app@{DIGEST}", "app:v1")]


def parsed(text, directory):
    return [(str(line.source), line.name) for line in image_list.parse(text.encode(), directory)]


@pytest.mark.parametrize(
    "text",
    [
        f"# Ours\npython:3.12  # for most tasks\n\n  ghcr.io/team/app@{DIGEST}\tapp:v1",
        f"\ufeffImage,Name\r\npython:3.12,\r\n,\r\nghcr.io/team/app@{DIGEST},app:v1\r\n",
        f'"name";"image"\r"";"python:3.12"\r"app:v1";"ghcr.io/team/app@{DIGEST}"\r',
        f"python:3.12\ndocker.io/library/python:3.12\nghcr.io/team/app@{DIGEST}\u00a0app:v1\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(text, tmp_path):
    assert parsed(text, tmp_path) == EXPECTED


def test_archives_are_found_beside_the_list_and_named_after_their_files(tmp_path):
    for name in ("My App.tar.gz", "saved"):
        (tmp_path / name).touch()
    expected = [(str(tmp_path / "My App.tar.gz"), "my-app"), (str(tmp_path / "saved"), "other")]
    assert parsed('"My App.tar.gz"\n./saved other', tmp_path) == expected


def test_every_mistake_is_named_with_its_line(tmp_path):
    text = "a:1 one\nPython:3\nb:1 two three\nc:1 3.12\nd:1 one\ngone.tar\nhttps://ghcr.io/a/b\napp#1"
    with pytest.raises(InvalidRequest) as raised:
        parsed(text, tmp_path)
    starts = ["Line 2: 'Python:3' is not an image", "Line 3 has 3 fields", "Line 4: '3.12' is not a valid name"]
    starts += ["Lines 1 and 5 give two images", "Line 6: There is no archive", "Line 7: 'https:", "Line 8: 'app#1'"]
    problems = str(raised.value).splitlines()[1:]
    assert [problem[: len(start)] for problem, start in zip(problems, starts, strict=True)] == starts
    for content, cause in [(b"# nothing\n", "names no image"), ("a:1".encode("utf-16"), "not UTF-8")]:
        with pytest.raises(InvalidRequest, match=cause):
            image_list.parse(content, tmp_path)


def test_logins_come_from_the_file_or_its_helpers_and_only_those_needed(tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-made-up"
    helper.write_text(
        "#!/bin/sh\nread -r host\n"
        '[ "$host" = helped.test ] || { echo credentials not found in native keychain; exit 1; }\n'
        """echo '{"Username": "robot", "Secret": "from helper"}'\n"""
    )
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    auths = {
        "https://index.docker.io/v1/": {"auth": base64.b64encode(b"me:pass:word").decode()},
        "unused.test": {"username": "a", "password": "b"},
        "token.test": {"identitytoken": "x"},
    }
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"auths": auths, "credsStore": "made-up", "credHelpers": {"broken.test": "absent"}}))
    logins = docker_logins.read(config, ["docker.io", "helped.test", "open.test"])
    assert {name: (login.username, login.password) for name, login in logins.items()} == {
        "docker.io": ("me", "pass:word"),
        "helped.test": ("robot", "from helper"),
    }
    for registry, cause in [("token.test", "identity token"), ("broken.test", "docker-credential-absent")]:
        with pytest.raises(SetupError, match=cause):
            docker_logins.read(config, [registry])


def test_the_client_goes_to_the_home_unless_told_and_never_to_e2b(tmp_path, monkeypatch):
    """Making a client sends nothing."""
    settings = Settings(home=tmp_path, port=9)
    monkeypatch.setenv("E2B_API_KEY", "e2b_of_another_service")
    monkeypatch.delenv("E2B_API_URL")
    assert ApiClient(settings).url == "https://api.localhost:9"
    monkeypatch.setenv("E2B_DOMAIN", "e2b.app")
    with pytest.raises(SetupError, match="E2B's own service"):
        ApiClient(settings)
    monkeypatch.delenv("E2B_DOMAIN")
    client = ApiClient(settings)
    assert (client.url, client.key) == ("http://127.0.0.1:9", (tmp_path / "api-key").read_text().strip())
