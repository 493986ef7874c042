import asyncio
import os
import time

import pytest

from hostagent.builds import turns
from hostagent.builds.accounts import Account
from hostagent.builds.cache import Stage, StepCache
from hostagent.builds.copying import placed, survey
from hostagent.builds.errors import StepFailed, UploadMissing
from hostagent.builds.job import PAGE_ENTRIES, Job
from hostagent.builds.uploads import IN_USE_S, Uploads
from hostagent.builds.variables import expand
from hostagent.images.entries import Entry
from hostagent.snapshots import repository
from hostagent.snapshots.layers import Layers, new_layer
from hostagent.snapshots.manifest import DiskImage, Manifest
from hostagent.snapshots.repository import Snapshots
from ramet.blobs.directory import DirectoryStore
from ramet.config import Settings
from ramet.errors import InvalidRequest, OverLimit
from ramet.files import MIB
from ramet.wire import Resources

KEYS = [letter * 16 for letter in "abc"]
SIZE = Resources(cpu_count=1, memory_mb=128, disk_mb=1024)


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$A/${A}x/$Ax", "a/ax/"),
        ("${NONE:-${A}}|${EMPTY:-b}|${EMPTY-b}", "a|b|"),
        ("${A:+$A:}rest ${NONE:+no}", "a:rest "),
        ("5$ $1 $(id) `id` \\ '$A' {}", "5$ $1 $(id) `id` \\ 'a' {}"),
        ("$HOME", "/root"),
    ],
)
def test_variables_expand_and_nothing_else_does(text, expanded):
    assert expand(text, {"A": "a", "EMPTY": ""}) == expanded


@pytest.mark.parametrize("text", ["${A", "${A:-b", "${A%b}", "${NONE:?say}", "${A:-" * 99 + "}" * 99, "$BIG" * 999])
def test_what_cannot_be_expanded_fails_the_step(text):
    with pytest.raises(StepFailed):
        expand(text, {"A": "a", "BIG": "x" * 1000})


@pytest.mark.parametrize(
    ("pattern", "members", "paths"),
    [
        (".", ["/", "a", "d/", "d/b"], ["/to/a", "/to/d", "/to/d/b"]),
        ("./d/", ["d/", "d/b"], ["/to/b"]),
        ("d/*", ["d/a", "d/e/", "d/e/b"], ["/to/a", "/to/e", "/to/e/b"]),
        ("d/**/*.py", ["d/x/y/a.py"], ["/to/x", "/to/x/y", "/to/x/y/a.py"]),
        ("app/\\[id\\]", ["app/[id]/", "app/[id]/page"], ["/to/page"]),
        ("app\\pages", ["app/pages/", "app/pages/one"], ["/to/one"]),
    ],
)
def test_copy_puts_what_is_under_the_source_or_its_first_wildcard_at_the_destination(pattern, members, paths):
    def read():
        return (Entry.directory(name[:-1]) if name.endswith("/") else Entry.file(name, b"") for name in members)

    entries = list(placed(read, survey(read, pattern).root, "/to", Account(5, 6, "/"), None))
    assert [entry.path for entry in entries] == paths
    assert {(entry.uid, entry.gid) for entry in entries} == {(5, 6)}


def test_copy_refuses_an_archive_of_other_files():
    with pytest.raises(StepFailed, match="not those of 'd'"):
        survey(lambda: iter([Entry.file("d/a", b""), Entry.file("dd/b", b"")]), "d")


async def test_a_build_is_final_only_in_the_answer_with_its_last_line():
    job = Job(log_kb=1024)
    job.output("\n".join(f"10%\r{number}" for number in range(PAGE_ENTRIES)))
    job.succeed(SIZE)
    first, last = await job.status(0, 60), await job.status(PAGE_ENTRIES, 60)
    assert (first.state, first.logs[7].message, last.state, len(last.logs)) == ("building", "7", "ready", 1)


async def test_a_background_build_goes_after_one_that_came_later(monkeypatch):
    monkeypatch.setattr(turns, "QUIET_S", 0.01)
    queue, order = turns.Turns(1, 1), []

    async def build(name, background):
        async with queue.take(background=background):
            order.append(name)

    async with queue.take(background=False):
        waiting = [asyncio.create_task(build("import", True))]
        await asyncio.sleep(0.05)
        waiting.append(asyncio.create_task(build("user", False)))
        await asyncio.sleep(0)
    await asyncio.gather(*waiting)
    assert order == ["user", "import"]


async def chunks(*parts):
    for part in parts:
        if isinstance(part, Exception):
            raise part
        yield part


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


async def test_uploads_are_whole_per_team_bounded_and_expire(tmp_path):
    uploads = Uploads(tmp_path, Settings(build_upload_team_mb=1), lambda: asyncio.sleep(0))
    most = bytes(MIB * 3 // 4)
    await uploads.put("one", KEYS[0], chunks(most))
    with pytest.raises(ConnectionError):
        await uploads.put("one", KEYS[0], chunks(b"half", ConnectionError()))
    with pytest.raises(OverLimit, match="RAMET_BUILD_UPLOAD_TEAM_MB"):
        await uploads.put("one", KEYS[1], chunks(b"x", most))
    with pytest.raises(UploadMissing):
        uploads.use("two", KEYS[0])
    with pytest.raises(InvalidRequest):
        uploads.use("one", "../" + KEYS[0])
    assert [path.read_bytes() for path in tmp_path.glob("*/*")] == [most]

    age(uploads.use("one", KEYS[0]), IN_USE_S + 1)
    await uploads.put("one", KEYS[1], chunks(most))
    await uploads.put("two", KEYS[2], chunks(most))
    age(uploads.use("two", KEYS[2]), 2 * 86_400)
    uploads.expire()
    assert [path.name for path in tmp_path.glob("*/*")] == [KEYS[1]]


async def test_the_cache_outlives_the_agent_and_drops_later_steps_of_older_builds_first(tmp_path):
    store = DirectoryStore(tmp_path / "blobs")
    snapshots = Snapshots(tmp_path / "snapshots", store, Layers(tmp_path / "layers", store, 0))
    cache = StepCache(tmp_path / "steps", snapshots, Settings())
    for key in ("old1", "old2", "new1", "new2", "stray"):
        manifest = Manifest(id=f"step-{key}", resources=SIZE, disk=DiskImage(format="qcow2", layers=()))
        snapshots.add(manifest)
        if key != "stray":
            await cache.put(key, Stage(manifest, free_mb=7), MIB)
    cache.note_use(["old1", "old2"])
    cache.note_use(["new1", "new2"])

    cache = StepCache(tmp_path / "steps", snapshots, Settings(build_cache_mb=3))
    await cache.trim()
    assert [manifest.id for manifest in snapshots.starting_with("step-")] == ["step-new1", "step-new2", "step-old1"]
    assert (cache.get("old2"), cache.get("old1").free_mb) == (None, 7)
    await snapshots.close()


async def test_snapshots_that_sleep_keep_their_layers_and_can_be_read_and_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(repository, "MAX_AWAKE", 2)
    store = DirectoryStore(tmp_path / "blobs")

    def opened():
        layers = Layers(tmp_path / "layers", store, 0)
        snapshots = Snapshots(tmp_path / "snapshots", store, layers)
        snapshots.load()
        return layers, snapshots

    layers, snapshots = opened()
    own = {f"t{number}": new_layer("disk") for number in range(6)}
    for name, layer in own.items():
        snapshots.add(Manifest(id=name, resources=SIZE, disk=DiskImage(format="qcow2", layers=(layer,))))
        layers.path(layer).write_bytes(b"data")
        if name != "t0":
            await snapshots.upload(name)
    assert len(snapshots._entries) <= 3
    assert not snapshots.is_durable("t0")
    await snapshots.upload("t0")
    await snapshots.delete("t1")
    await layers.collected()

    layers, snapshots = opened()
    await snapshots.delete("t2")
    await layers.collected()
    left = {manifest.id: manifest.disk.layers[0].id for manifest in snapshots.starting_with("t")}
    assert left == {name: own[name].id for name in ("t0", "t3", "t4", "t5")}
    assert store.names("layers") == sorted(left.values())
