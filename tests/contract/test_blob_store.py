"""What every blob store must do, and what the shared ones must do besides."""

import io
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ramet.blobs import s3 as s3_module
from ramet.blobs import shared, tier
from ramet.blobs.choice import open_store
from ramet.blobs.format import CHUNK_SIZE, Blob, pack, unpack
from ramet.blobs.store import StoreUnavailable, Tail
from ramet.config import Settings, load_settings
from ramet.errors import CorruptData, NotFound, SetupError
from ramet.files import MIB

SHARED = ["shared", "s3", "tiered"]
PART = 8 * MIB
LARGE = random.Random(1).randbytes(3 * PART + 5)
SMALL = LARGE[: 3 * CHUNK_SIZE]
IMPATIENT = {"store_patience_s": 0.3}


@pytest.fixture
def mount(tmp_path):
    (tmp_path / "mount" / shared.ROOT).mkdir(parents=True)
    return tmp_path / "mount"


@pytest.fixture
def kind():
    return "s3"


@pytest.fixture
def host(request, kind, tmp_path, mount):
    """Opens the test's store, as some host would."""
    chosen = {"shared_dir": mount} if kind in ("shared", "tiered") else {}
    if kind in ("s3", "tiered"):
        bucket, proxy = request.getfixturevalue("s3").bucket, request.getfixturevalue("proxy")
        chosen |= {"s3_url": f"s3://{bucket}/{tmp_path.name}", "s3_endpoint": proxy.endpoint}
    return lambda name="one", **more: open_store(Settings(home=tmp_path / name, **chosen | more))


@pytest.fixture
def store(host):
    return host()


def over(*kinds):
    return pytest.mark.parametrize("kind", kinds)


def interrupted(data):
    yield data
    raise ConnectionError


@over("directory", *SHARED)
def test_a_blob_is_read_by_range(store):
    store.put("layers/a", [b"0123", b"", b"456789"])
    assert (store.size("layers/a"), store.read("layers/a", 3, 4), store.read("layers/a", 8, 99)) == (10, b"3456", b"89")
    assert (store.read("layers/a", 10, 1), store.read("layers/a", 2, 0)) == (b"", b"")
    assert (store.names("layers"), store.names("manifests")) == (["a"], [])
    for fresh in (False, False, True):
        assert store.pieces("layers/a", 1, [2, 3], fresh=fresh) == [b"12", b"345"]
        assert store.tail("layers/a", 3, fresh=fresh) == Tail(b"789", 10)
        assert store.tail("layers/a", 99, fresh=fresh) == Tail(b"0123456789", 10)
    store.put("marks/empty", [])
    assert (store.size("marks/empty"), store.tail("marks/empty", 9, fresh=True)) == (0, Tail(b"", 0))


@over("directory", *SHARED)
def test_a_deleted_blob_is_gone_and_deleting_is_repeatable(store):
    digest = pack(store, "layers/a", io.BytesIO(b"x"))
    assert Blob(store, "layers/a", digest).chunk(0) == b"x"
    store.delete("layers/a")
    store.delete("layers/a")
    assert (store.size("layers/a"), store.names("layers")) == (None, [])
    for read in (lambda: store.read("layers/a", 0, 1), lambda: Blob(store, "layers/a", digest)):
        with pytest.raises(NotFound):
            read()


@over("directory", *SHARED)
def test_a_blob_is_invisible_until_whole_and_a_failed_put_leaves_no_trace_in_the_next(store):
    def parts():
        yield LARGE
        assert (store.size("layers/a"), store.names("layers")) == (None, [])
        raise ConnectionError

    with pytest.raises(ConnectionError):
        store.put("layers/a", parts())
    store.discard_unfinished()
    assert (store.size("layers/a"), store.names("layers")) == (None, [])
    other = LARGE[:PART] + b"shorter and different"
    store.put("layers/a", [other])
    assert store.read("layers/a", 0, len(LARGE)) == other


@over("directory", *SHARED)
def test_a_listing_has_sizes_and_times_and_a_replaced_blob_is_seen_at_once(store):
    for name in ("b-2", "a", "b-1"):
        store.put(f"manifests/{name}", [name.encode()])
    assert [(entry.name, entry.size) for entry in store.entries("manifests")] == [("a", 1), ("b-1", 3), ("b-2", 3)]
    assert all(abs(entry.modified - time.time()) < 600 for entry in store.entries("manifests"))
    assert store.names("manifests", "b-") == ["b-1", "b-2"]
    for content in (b"old", b"new"):
        pack(store, "manifests/a", io.BytesIO(content))
        assert unpack(store, "manifests/a") == content


@over(*SHARED)
def test_hosts_that_put_one_blob_at_once_never_leave_a_mixture(host):
    def put(name):
        try:
            host(name).put("manifests/a", [name.encode() * MIB])
        except StoreUnavailable:
            return None
        return name.encode() * MIB

    with ThreadPoolExecutor() as threads:
        written = list(threads.map(put, "xyz"))
    assert host().read("manifests/a", 0, 2 * MIB) in written


@over("shared", "s3")
def test_the_next_agent_sends_only_what_is_missing_unless_a_day_has_passed(host, kind, request, monkeypatch):
    proxy = request.getfixturevalue("proxy") if kind == "s3" else None

    def sent_by_next_agent(key):
        def written():
            with open("/proc/self/io") as counters:  # noqa: PTH123
                return proxy.bytes_up if proxy else int(counters.read().split()[3])

        before = written()
        host().put(key, [LARGE])
        sent = written() - before
        assert host("other").read(key, 0, len(LARGE) + 1) == LARGE
        return sent // PART

    for key in ("layers/a", "layers/b"):
        with pytest.raises(ConnectionError):
            host().put(key, interrupted(LARGE[: 2 * PART]))
    host("other").discard_unfinished()
    assert sent_by_next_agent("layers/a") == 1
    monkeypatch.setattr(s3_module if proxy else shared, "ABANDONED_AFTER_S", -600)
    host("other").discard_unfinished()
    assert sent_by_next_agent("layers/b") == 3


def calls(store):
    return [
        lambda: store.size("layers/a"),
        lambda: store.read("layers/a", 0, 1),
        lambda: store.entries("layers"),
        lambda: store.put("layers/b", [b"x"]),
        lambda: store.delete("layers/b"),
        lambda: Blob(store, "layers/a"),
        store.discard_unfinished,
    ]


def assert_unavailable(store, why):
    with ThreadPoolExecutor(8) as threads:
        errors = [outcome.exception() for outcome in [threads.submit(call) for call in calls(store)]]
    assert all(isinstance(error, StoreUnavailable) and why in str(error) for error in errors), errors
    return errors


@over("shared")
def test_an_unmounted_directory_is_not_an_empty_store_and_is_not_written_to(store, mount):
    store.put("layers/a", [b"x"])
    away = (mount / shared.ROOT).rename(mount.parent / "away")
    assert_unavailable(store, "Mount it")
    assert not list(mount.iterdir())
    away.rename(mount / shared.ROOT)
    assert store.names("layers") == ["a"]


@over("shared")
def test_a_call_that_hangs_in_the_filesystem_ends_at_the_deadline(host, mount):
    store = host(**IMPATIENT)
    (mount / shared.ROOT / "layers").mkdir()
    os.mkfifo(pipe := mount / shared.ROOT / "layers/a")  # Opening it blocks, as any call on a hard mount can.
    with pytest.raises(StoreUnavailable, match="did not answer"):
        store.read("layers/a", 0, 1)
    os.close(os.open(pipe, os.O_RDWR))


@pytest.mark.parametrize(("mode", "why"), [("failing", "503"), ("silent", "Timeout"), ("absent", "Connection")])
def test_an_outage_is_never_taken_for_a_missing_blob(host, proxy, mode, why, request):
    if mode != "silent":
        request.getfixturevalue("unhurried_requests")
    proxy.mode = mode
    assert_unavailable(host(**IMPATIENT), why)


def test_a_wrong_bucket_or_secret_is_named_and_the_secret_is_not(host, s3, monkeypatch):
    store = host(s3_url="s3://no-such-bucket/x")
    for call in calls(store)[:3]:
        with pytest.raises(StoreUnavailable, match="NoSuchBucket"):
            call()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    assert "not-the-secret" not in str(assert_unavailable(host(), "403"))


def test_requests_that_fail_or_are_damaged_on_their_way_are_made_again(store, proxy):
    turns = iter(["failing", "absent", "well"] * 2 + ["corrupting"] * 2)
    proxy.mode = lambda *_: next(turns, "well")
    digest = pack(store, "layers/a", io.BytesIO(LARGE))
    turns = iter(["corrupting", "failing", "well", "absent", "corrupting", "well", "well", "corrupting"])
    assert b"".join(Blob(store, "layers/a", digest).chunks()) == LARGE
    turns = iter(["corrupting"])
    store.put("manifests/a", [b"exact"])
    assert store.read("manifests/a", 0, 9) == b"exact"


def test_a_chunk_that_always_arrives_corrupt_is_reported(store, proxy):
    blob = Blob(store, "layers/a", pack(store, "layers/a", io.BytesIO(SMALL)))
    proxy.mode = "corrupting"
    with pytest.raises(CorruptData, match="layers/a is corrupt: chunk 1"):
        blob.chunk(1)


def test_transfers_are_parallel_and_take_few_requests(store, proxy):
    proxy.mode, proxy.delay_s = "slow", 0.3
    digest = pack(store, "layers/a", io.BytesIO(LARGE))
    assert proxy.most_at_once > 1
    proxy.reset()
    blob = Blob(store, "layers/a", digest)
    assert proxy.requests == 2
    assert b"".join(blob.chunks()) == LARGE
    assert proxy.requests == 2 + 4 and proxy.most_at_once > 1
    proxy.mode = "well"
    pack(store, "manifests/a", io.BytesIO(b"{}"))
    proxy.reset()
    assert (unpack(store, "manifests/a"), proxy.requests) == (b"{}", 1)


@pytest.mark.slow
def test_a_listing_goes_past_its_first_page(store):
    names = [f"{number:04}" for number in range(1005)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: store.put(f"marks/{name}", []), names))
    assert store.names("marks") == names


def tier_files(mount):
    return [path for path in mount.rglob("*") if path.is_file()]


@over("tiered")
def test_what_one_host_has_read_another_gets_from_the_tier_and_bad_copies_are_mended(host, proxy, mount):
    digest = pack(host(), "layers/a", io.BytesIO(SMALL))
    assert Blob(host(), "layers/a", digest).chunk(1) == SMALL[CHUNK_SIZE : 2 * CHUNK_SIZE]
    assert b"".join(Blob(host("two"), "layers/a", digest).chunks()) == SMALL
    intact = {path: path.read_bytes() for path in tier_files(mount)}
    for path, data in intact.items():
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert b"".join(Blob(host("three"), "layers/a", digest).chunks()) == SMALL
    assert {path: path.read_bytes() for path in tier_files(mount)} == intact
    proxy.mode = "absent"
    assert Blob(host("four", **IMPATIENT), "layers/a", digest).read(0, len(SMALL)) == SMALL


@over("tiered")
def test_a_tier_that_is_not_mounted_is_passed_by_and_not_written_to(store, mount):
    shutil.rmtree(mount / shared.ROOT)
    assert Blob(store, "layers/a", pack(store, "layers/a", io.BytesIO(SMALL))).read(0, len(SMALL)) == SMALL
    assert not list(mount.iterdir())


@over("directory")
def test_the_tier_stays_within_its_bound(store, mount):
    bound, piece = tier.SHARDS * 32768, 8192
    store.put("layers/a", [LARGE])
    pieces = tier.TieredStore(store, mount, bound).pieces("layers/a", 0, [piece] * 1024, fresh=False)
    assert b"".join(pieces) == LARGE[: 1024 * piece]
    assert bound / 2 < sum(path.stat().st_size for path in tier_files(mount)) <= bound


@pytest.mark.parametrize(
    ("variables", "why"),
    [
        ({"RAMET_S3_URL": "bucket/prefix"}, "s3://BUCKET"),
        ({"RAMET_S3_URL": "s3://bucket/../x"}, "s3://BUCKET"),
        ({"RAMET_S3_URL": "s3://bucket", "RAMET_S3_ENDPOINT": "127.0.0.1:9"}, "http://HOST"),
        ({"RAMET_S3_ENDPOINT": "http://127.0.0.1:9"}, "RAMET_S3_URL is not"),
        ({"RAMET_S3_URL": "s3://bucket", "RAMET_S3_ENDPOINT": "http://127.0.0.1:9"}, "no AWS credentials"),
    ],
)
def test_a_wrong_setting_is_named(variables, why, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (variables | {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=why):
        open_store(load_settings())
