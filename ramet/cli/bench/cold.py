"""What a start costs the store on a host that holds nothing. The figures are counts, from the host's own metrics."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from e2b import Sandbox, Template

from hostagent.disks.loading import traces
from hostagent.sharing import membership, snapshots
from hostagent.snapshots import layers, repository
from hostagent.snapshots.manifest import Manifest
from ramet.blobs.choice import open_store
from ramet.blobs.format import unpack
from ramet.blobs.shared import ROOT
from ramet.blobs.store import BlobStore
from ramet.cli.bench.phases import scrape
from ramet.cli.bench.report import Results
from ramet.cli.bench.service import QUIET_WINDOW_S, own_settings, serving
from ramet.cli.bench.session import LIFETIME_S, PATIENCE_S
from ramet.config import Settings
from ramet.errors import RametError, SetupError
from ramet.files import MIB
from ramet.ids import new_id
from ramet.progress import step
from ramet.sharing_wire import BASE_PREFIX

IMAGE_MB = 2048
CREATES = 100
MEMORY_MB = 256
TEMPLATE = "large"

# The base template's Debian, and then files that do not compress until the file system holds enough.
_FILL = """mkdir /data && python3 -c '
import os, shutil
for number in range(max(1, {size_mb} - (shutil.disk_usage("/").used >> 20))):
    with open(f"/data/{{number}}", "wb") as file:
        file.write(os.urandom(1 << 20))
os.symlink(str(number // 2), "/data/middle")
' && md5sum /data/middle > /data/sum"""
# No boot has read that file, so it is in no memory layer.
_FIRST_COMMAND = "md5sum --check /data/sum"
_KINDS = (repository.KIND, snapshots.BOOTS, layers.KIND, traces.KIND, membership.KIND)


@dataclass(frozen=True)
class _Traffic:
    requests: float
    read_mb: float


def check(settings: Settings) -> str:
    """Returns the kind of store that will be measured."""
    if not settings.shares_store:
        raise SetupError("The part cold-start needs a shared store. Set RAMET_S3_URL or RAMET_SHARED_DIR.")
    if settings.disks != "qcow2":
        raise SetupError(
            "The part cold-start cannot empty overlaybd's cache. Set RAMET_DISKS=qcow2 and RAMET_ENGINE=qemu."
        )
    open_store(settings).names(membership.KIND)
    return "S3" if settings.s3_url else "shared directory"


@contextmanager
def _scratch_store(settings: Settings) -> Iterator[dict[str, object]]:
    """The settings of a new store inside the configured one. It has no tier, which would warm the later starts."""
    name = new_id("ramet-bench-")
    if settings.s3_url:
        place: dict[str, object] = {"s3_url": f"{settings.s3_url.rstrip('/')}/{name}"}
        try:
            yield place | {"s3_endpoint": settings.s3_endpoint}
        finally:
            store = open_store(settings.model_copy(update=place | {"shared_dir": None}))
            for key in [f"{kind}/{each}" for kind in _KINDS for each in store.names(kind)]:
                store.delete(key)
    else:
        with tempfile.TemporaryDirectory(prefix=name, dir=settings.shared_dir) as directory:
            Path(directory, ROOT).mkdir()
            yield {"shared_dir": Path(directory)}


def _wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise RametError(f"The benchmark's Ramet did not finish {what}.")
        time.sleep(QUIET_WINDOW_S)


def _build(settings: Settings, store: BlobStore) -> float:
    """Returns how many MiB the image's disk takes in the store."""
    with serving(settings), step(f"Building an image of {IMAGE_MB} MiB"):
        _wait_until(lambda: store.names(snapshots.BOOTS, BASE_PREFIX), "storing the base template")
        recipe = Template().from_template("base").run_cmd(_FILL.format(size_mb=IMAGE_MB), user="root")
        Template.build(recipe, TEMPLATE, cpu_count=1, memory_mb=MEMORY_MB, request_timeout=PATIENCE_S)
        (name,) = (name for name in store.names(repository.KIND) if not name.startswith(BASE_PREFIX))
        _wait_until(lambda: store.names(snapshots.BOOTS, name), "storing the image's boot")
    manifest = Manifest.decode(name, unpack(store, f"{repository.KIND}/{name}"))
    return sum(store.size(f"{layers.KIND}/{layer.id}") or 0 for layer in manifest.disk.layers) / MIB


def _traffic(settings: Settings) -> _Traffic:
    assert settings.monitor_port is not None
    samples = scrape(settings.monitor_port)
    moved = [sample for sample in samples if sample.name == "ramet_store_bytes_total"]
    return _Traffic(
        requests=sum(sample.value for sample in samples if sample.name == "ramet_store_requests_total"),
        read_mb=sum(sample.value for sample in moved if sample.labels["direction"] == "read") / MIB,
    )


def _start_at_once(count: int) -> None:
    with ThreadPoolExecutor(count) as threads:
        sandboxes = list(
            threads.map(
                lambda _: Sandbox.create(TEMPLATE, timeout=LIFETIME_S, request_timeout=PATIENCE_S), range(count)
            )
        )
    for sandbox in sandboxes:
        with sandbox:
            sandbox.commands.run(_FIRST_COMMAND, timeout=PATIENCE_S, request_timeout=PATIENCE_S)


def _on_a_cold_host(settings: Settings, count: int, title: str) -> _Traffic:
    for cache in ("host", "chunks-1"):
        shutil.rmtree(settings.home / cache)
    with serving(settings), step(title):
        # The last thing that a new host fetches unasked is the base template's memory, of which the image uses none.
        _wait_until(lambda: any(not path.suffix for path in settings.home.glob("host/memory/*/*")), "warming up")
        before = _traffic(settings)
        _start_at_once(count)
        time.sleep(settings.trace_s + 2)  # Storing the trace is part of the cost.
        after = _traffic(settings)
    return _Traffic(after.requests - before.requests, after.read_mb - before.read_mb)


def measure(settings: Settings, results: Results) -> None:
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=settings.home) as name, _scratch_store(settings) as place:
        alone = {"uplink": "none", "warm_pool": 0, "agent_token_file": None, "collection_interval_s": 0}
        own = own_settings(settings, Path(name, "home"), settings.address_pool)
        own = own.model_copy(update=place | alone)
        results.add("image_stored_mib", _build(own, open_store(own)))
        first = _on_a_cold_host(own, 1, "The image's first start on a cold host")
        one = _on_a_cold_host(own, 1, "One start on another cold host")
        many = _on_a_cold_host(own, CREATES, f"{CREATES} starts at once on another cold host")
    results.add("first_cold_start_mib", first.read_mb)
    results.add("later_cold_start_mib", one.read_mb)
    results.add("one_cold_start_requests", one.requests)
    results.add("many_cold_starts_requests", many.requests)
