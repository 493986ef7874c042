"""What every blob store must do."""

import pytest

from ramet.blobs.directory import DirectoryStore
from ramet.errors import NotFound


@pytest.fixture(params=[DirectoryStore])
def store(request, tmp_path):
    return request.param(tmp_path / "store")


def test_a_blob_is_read_by_range(store):
    store.put("layers/a", [b"0123", b"", b"456789"])
    assert (store.size("layers/a"), store.read("layers/a", 3, 4), store.read("layers/a", 8, 99)) == (10, b"3456", b"89")
    assert (store.names("layers"), store.names("manifests")) == (["a"], [])


def test_a_deleted_blob_is_gone_and_deleting_is_repeatable(store):
    store.put("layers/a", [b"x"])
    store.delete("layers/a")
    store.delete("layers/a")
    assert (store.size("layers/a"), store.names("layers")) == (None, [])
    with pytest.raises(NotFound):
        store.read("layers/a", 0, 1)


def test_a_blob_is_invisible_until_whole_and_absent_if_its_put_fails(store):
    def parts():
        yield bytes(1 << 20)
        assert (store.size("layers/a"), store.names("layers")) == (None, [])
        raise ConnectionError

    with pytest.raises(ConnectionError):
        store.put("layers/a", parts())
    store.discard_unfinished()
    assert (store.size("layers/a"), store.names("layers")) == (None, [])
