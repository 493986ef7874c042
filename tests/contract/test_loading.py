"""Disks that load on demand from S3: the cache, traces, and a real guest through an outage."""

import asyncio
import hashlib
import io
import random
import shutil
import signal
from contextlib import AsyncExitStack

import httpx
import pytest

from hostagent import parts
from hostagent.bare import BareHost
from hostagent.disks.base import StoredLayer
from hostagent.disks.loading import serving
from hostagent.disks.loading.cache import ChunkCache
from hostagent.disks.loading.client import EndpointClient
from hostagent.guest import startup
from hostagent.guest.kernel import BootFiles
from hostagent.snapshots import endpoint as http_endpoint
from hostagent.templates.base import RESOURCES
from ramet.blobs.choice import open_store
from ramet.blobs.format import CHUNK_SIZE, pack, unpack
from ramet.blobs.store import StoreUnavailable
from ramet.config import Settings
from ramet.errors import NotFound, SetupError
from tests.contract.test_engine_and_disks import capture, shell
from tests.s3 import LayerService

CONTENT = random.Random(2).randbytes(8 * CHUNK_SIZE + 100)


@pytest.fixture
def host_settings(s3, proxy, tmp_path):
    place = {"s3_url": f"s3://{s3.bucket}/{tmp_path.name}", "s3_endpoint": proxy.endpoint}
    yield lambda name, **more: Settings(home=tmp_path / name, disk_reserve_mb=0, **place | more)
    shutil.rmtree(tmp_path)


@pytest.fixture
def store(host_settings):
    return open_store(host_settings("writer"))


@pytest.fixture
def layer(store):
    return StoredLayer("disk-a", pack(store, "layers/disk-a", io.BytesIO(CONTENT)))


async def read_chunks(loader, layer, numbers, reader=""):
    for at in (number * CHUNK_SIZE + 7 for number in numbers):
        assert await loader.read(layer, at, at + 50, reader) == CONTENT[at : at + 50]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)


async def test_a_hundred_readers_cost_what_one_does_and_the_cache_outlives_its_process(host_settings, layer, proxy):
    settings = host_settings("one")
    proxy.reset()
    async with serving.loading(settings) as loader:
        await asyncio.gather(*(read_chunks(loader, layer, [1, 8, 3]) for _ in range(100)))
        assert proxy.requests == 2 + 3
        with pytest.raises(SetupError, match="Another process"):
            await AsyncExitStack().enter_async_context(serving.loading(settings))
    damaged = settings.home / "chunks-1" / hashlib.sha256(CONTENT[CHUNK_SIZE : 2 * CHUNK_SIZE]).hexdigest()
    damaged.write_bytes(bytes(CHUNK_SIZE))
    proxy.reset()
    async with serving.loading(settings) as loader:
        await read_chunks(loader, layer, [1, 8, 3])
    assert (proxy.requests, damaged.read_bytes()) == (2 + 1, CONTENT[CHUNK_SIZE : 2 * CHUNK_SIZE])


def test_the_cache_keeps_what_was_used_last_within_its_bound_and_off_the_disks_reserve(tmp_path):
    chunks = [bytes([number]) * 1000 for number in range(5)]
    digests = [hashlib.sha256(chunk).digest() for chunk in chunks]
    cache = ChunkCache(tmp_path, 3000, 0)
    for digest, chunk in zip(digests, chunks, strict=True):
        cache.put(digest, chunk)
        assert cache.get(digests[0]) == chunks[0]
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {chunks[0], chunks[3], chunks[4]}
    ChunkCache(tmp_path, 1000, 0)
    assert len(list(tmp_path.iterdir())) == 1
    ChunkCache(tmp_path, 3000, reserve_bytes=2**62).put(digests[1], chunks[1])
    assert not list(tmp_path.iterdir())


async def test_what_a_start_read_on_one_host_is_prefetched_on_others(host_settings, store, layer, proxy, tmp_path):
    store.put("traces/disk-top", [b"damaged"])
    chain, first = [layer, tmp_path / "disk-top"], host_settings("first", trace_s=1)
    async with serving.loading(first) as loader:
        await loader.read(layer, 0, len(CONTENT))  # So that the reads below take no time.
        await EndpointClient(first).start(chain, "ours")
        await read_chunks(loader, layer, [5, 2], "ours")
        await read_chunks(loader, layer, [6], "another")
        await until(lambda: store.size("traces/disk-top") != len(b"damaged"))
    assert unpack(store, "traces/disk-top") == b'{"ramet_trace":1,"chunks":[["disk-a",5],["disk-a",2]]}'

    def cached(settings):
        held = {path.read_bytes() for path in settings.home.glob("chunks-1/*") if not path.suffix}
        return [number for number in range(9) if CONTENT[number * CHUNK_SIZE :][:CHUNK_SIZE] in held]

    async with serving.loading(second := host_settings("second")):
        await EndpointClient(second).prefetch([*chain, tmp_path / "disk-of-a-later-snapshot"])
        assert cached(second) == [0, 2, 5]
    async with serving.loading(third := host_settings("third")):
        await EndpointClient(third).start(chain, "ours")
        await until(lambda: cached(third) == [0, 2, 5])


async def test_overlaybds_reads_are_traced_and_prefetched_through_the_tier(host_settings, layer, proxy, tmp_path):
    (tmp_path / "mount/ramet-1").mkdir(parents=True)
    first, second = (host_settings(name, shared_dir=tmp_path / "mount", disks="overlaybd", trace_s=1) for name in "ab")

    async def read_as_the_daemon(settings, loader):
        app = http_endpoint.LayerEndpoint(loader, http_endpoint.secret(settings))
        url, at = f"{http_endpoint.url(settings)}/{http_endpoint.blob_name(layer)}", 4 * CHUNK_SIZE
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            assert (await client.get(url, headers={"Range": f"bytes={at}-{at + 9}"})).content == CONTENT[at : at + 10]

    async with serving.loading(first) as loader:
        await read_as_the_daemon(first, loader)  # So that the read that counts takes no time.
        await EndpointClient(first).start([layer], "")
        await read_as_the_daemon(first, loader)
        await until(lambda: loader.store.names("traces"))
    proxy.reset()
    async with serving.loading(second) as loader:
        await parts.open_disks(second, tmp_path).prefetch([layer])
        assert [path.rpartition(tmp_path.name)[2] for _, path in proxy.log] == ["/traces/disk-a"]
        proxy.mode = "absent"
        shutil.rmtree(tmp_path / "mount")
        await read_as_the_daemon(second, loader)


@pytest.mark.usefixtures("unhurried_requests")
async def test_a_disk_that_cannot_be_opened_says_why(host_settings, layer, proxy, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hostagent.disks.loading.client.RESTART_S", 0.2)
        with pytest.raises(StoreUnavailable, match="Run `ramet layers`"):
            await parts.open_disks(host_settings("one"), tmp_path).open([layer], tmp_path / "upper", 64)
    settings = host_settings("one", store_patience_s=0.3)
    disks = parts.open_disks(settings, tmp_path)
    async with serving.loading(settings):
        proxy.mode = "failing"
        with pytest.raises(StoreUnavailable, match="answered 503"):
            await disks.open([layer], tmp_path / "upper", 64)
    proxy.mode = "well"
    async with serving.loading(host_settings("one")):
        with pytest.raises(NotFound, match="layers/disk-b"):
            await disks.open([StoredLayer("disk-b", layer.digest)], tmp_path / "upper", 64)
    with pytest.raises(SetupError, match="Shorten RAMET_HOME"):
        parts.open_disks(host_settings("x" * 100), tmp_path)


@pytest.mark.slow
async def test_a_guests_read_outlasts_an_outage_a_capture_and_the_endpoints_death(
    host_settings,
    store,
    proxy,
    base_image,
    tmp_path,
):
    settings = host_settings("home", store_patience_s=1, engine="qemu", disks="qcow2")
    names = ("s3_url", "s3_endpoint", "store_patience_s")
    endpoint = LayerService(tmp_path, **{name: getattr(settings, name) for name in names})
    async with AsyncExitStack() as undo:
        undo.callback(endpoint.close)
        await asyncio.to_thread(endpoint.start)
        boot_files = BootFiles.assemble(base_image.kernel, tmp_path / "initramfs")
        engine = await parts.open_engine(settings, tmp_path / "engine", boot_files)
        host = BareHost(engine, parts.open_disks(settings, tmp_path), tmp_path)
        async with host.launch(RESOURCES, [base_image.layer], boot_files) as parent:
            await parent.vm.resume()
            await startup.after_boot(parent.vm, parent.guest, "parent")
            write = "head -c 6M /dev/urandom > /data; md5sum < /data; sync; echo 3 > /proc/sys/vm/drop_caches"
            expected = await shell(parent.guest, write)
            state, memory, _ = await capture(host, parent, parent.memory)
        with parent.upper.open("rb") as sealed:
            stored = StoredLayer("disk-a", await asyncio.to_thread(pack, store, "layers/disk-a", sealed))

        child = await undo.enter_async_context(host.launch(RESOURCES, [base_image.layer, stored], state, memory))
        await child.vm.resume()
        await startup.after_restore(child.vm, child.guest, "child", was_frozen=False)
        proxy.mode = "absent"
        proxy.reset()
        reading = asyncio.create_task(shell(child.guest, "md5sum < /data"))
        await until(lambda: proxy.requests)
        with pytest.raises(StoreUnavailable, match=r"runs on.*is unavailable"):
            await child.vm.pause()
        proxy.mode = "corrupting"
        await asyncio.to_thread(endpoint.stop, signal.SIGKILL)
        await asyncio.to_thread(endpoint.start)
        await until(lambda: "is corrupt" in endpoint.output())
        assert not reading.done()
        proxy.mode = "well"
        assert await reading == expected

        _, _, upper = await capture(host, child, memory)
        adopted = await host.disks.adopt(child.disk.name, child.upper, upper, RESOURCES.disk_mb)
        adopted.monitor = child.disk.monitor
        await adopted.find_top()
        assert (adopted.upper, adopted.top, adopted.reads_can_wait) == (upper, child.disk.top, True)
