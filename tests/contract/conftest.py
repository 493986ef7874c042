import pytest

from controlplane.db.opening import open_database
from ramet.blobs import s3 as s3_store
from ramet.config import Settings
from tests.s3 import Proxy, running_s3

# Unlike C, this collation passes over punctuation, as those of most installations do.
LINGUISTIC = "LOCALE_PROVIDER icu ICU_LOCALE 'en-US-u-ka-shifted'"


@pytest.fixture(params=["sqlite", "postgresql"])
async def database(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database(LINGUISTIC) if request.param == "postgresql" else None
    async with open_database(Settings(home=tmp_path, database_url=url, database_timeout_s=120)) as database:
        yield database


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """With a `bucket`, and with its credentials in this process's environment."""
    with running_s3(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.credentials.items():
            patch.setenv(name, value)
        server.bucket = server.new_bucket()
        yield server


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port) as proxy:
        yield proxy


@pytest.fixture
def unhurried_requests(monkeypatch):
    """A short patience ends the retries, and no longer each request, which on a busy machine would time out."""
    connect = s3_store._connect
    monkeypatch.setattr(s3_store, "_connect", lambda endpoint, _: connect(endpoint, timeout_s=60))
