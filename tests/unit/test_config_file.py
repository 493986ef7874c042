from pathlib import Path

import pytest

from ramet.config import Settings
from ramet.errors import SetupError
from ramet.remote import endpoint
from ramet.remote.config_file import parse

TEXT = '# café\napi_url = "http://127.0.0.1:1"\napi_key = "e2b_secret"\ntimeout = 60\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_reads_the_same_however_it_was_saved(encoding, newline):
    found = parse(Path("c"), TEXT.replace("\n", newline).encode(encoding))
    assert (found.api_url, found.api_key, found.timeout) == ("http://127.0.0.1:1", "e2b_secret", 60)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("API_KEY = 'e2b_secret'", "Did you mean api_key"),
        ("[default]", "The keys are"),
        ("run = 5", "run: Input should be a valid string"),
        ("run = “e2b_secret”", 'key = "text"'),
        ('admin_key_file = "C:\\Users\\me"', "single quotes"),
        ("timeout = 5", "overwrite"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_no_value_is_repeated(line, said):
    with pytest.raises(SetupError, match=f"^c, line 5: .*{said}") as raised:
        parse(Path("c"), (TEXT + line).replace("\n", "\r\n").encode("utf-8-sig"))
    assert "secret" not in str(raised.value)


def test_variables_come_before_the_home_and_that_before_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "config.toml").write_text(TEXT)
    monkeypatch.delenv("RAMET_HOME", raising=False)
    assert endpoint.find(Settings(config=config)).url == "http://127.0.0.1:9"
    monkeypatch.delenv("E2B_API_URL"), monkeypatch.delenv("E2B_DOMAIN")
    assert endpoint.find(Settings(config=config, home=tmp_path, port=2)).url == "http://127.0.0.1:2"
    assert endpoint.find(Settings(config=config)).key == "e2b_secret"
    config.write_text('api_url = "https://api.e2b.app"')
    with pytest.raises(SetupError, match="E2B's own service"):
        endpoint.find(Settings(config=config))
