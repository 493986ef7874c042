import errno
import shutil
from dataclasses import replace

import pytest

from hostagent.guest.messages import ChangeDecoder, Watch
from hostagent.guest.streams import TOO_MANY_DIRECTORIES, TOO_MANY_WATCHERS, WATCH_OVERFLOW
from tests.guestd.test_operations import fails


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/old/deep").mkdir(parents=True)
    return tmp_path / "root"


@pytest.fixture
def watch(daemon, root):
    return Watch(daemon.user, str(root), True, False, False, 10, 100, 1 << 20)


async def changes(guest, name="w"):
    return [f"{change.kind.name} {change.name}" for change in await guest.take_changes(name, 1 << 24)]


async def test_each_kind_of_change_is_reported_once(guest, watch, root):
    await guest.add_watcher("w", watch)
    await guest.add_watcher("flat", replace(watch, recursive=False))
    (root / "old/deep/a").write_text("x")
    (root / "old/deep/a").rename(root / "b")
    (root / "old").chmod(0o700)
    (root / "b").unlink()
    assert await changes(guest) == [
        *("CREATE old/deep/a", "WRITE old/deep/a", "RENAME old/deep/a"),
        *("CREATE b", "CHMOD old", "REMOVE b"),
    ]
    assert await changes(guest, "flat") == ["CREATE b", "CHMOD old", "REMOVE b"]
    shutil.rmtree(root)
    assert await changes(guest) == ["REMOVE old/deep", "REMOVE old", "REMOVE ."]
    assert await changes(guest) == []


async def test_a_recursive_watch_follows_directories_and_no_links(daemon, guest, watch, root):
    await guest.add_watcher("w", watch)
    # guestd makes all three before it looks at any event.
    await guest.make_directory(daemon.user, str(root / "x/y/z"))
    assert [change for change in await changes(guest) if "CREATE" in change] == [
        "CREATE x",
        "CREATE x/y",
        "CREATE x/y/z",
    ]
    (root / "x").rename(root / "moved")
    (root / "old").rename(root.parent / "outside")
    (root / "link").symlink_to(root.parent / "outside")
    assert await changes(guest) == ["RENAME x", "CREATE moved", "RENAME old", "CREATE link"]
    (root / "link/deep/unseen").mkdir()
    (root / "moved/y/z/seen").mkdir()
    assert await changes(guest) == ["CREATE moved/y/z/seen"]


async def test_a_watcher_outlives_its_session_until_it_is_removed(daemon, watch, root):
    async with daemon.session() as first:
        await first.add_watcher("w", replace(watch, with_entries=True))
    (root / "new").mkdir()
    async with daemon.session() as second:
        (change,) = await second.take_changes("w", 1 << 20)
        assert change.entry.path == str(root / "new")
        await second.remove_watcher("w")
        assert await fails(changes(second)) == errno.ESRCH


async def test_a_stream_that_falls_behind_ends_with_an_error_and_no_gap(guest, watch, root):
    names, seen, decoder = [f"{number:0200}" for number in range(3000)], [], ChangeDecoder()

    async def read():
        async for data in stream.chunks():
            seen.extend(change.name for change in decoder.feed(data))

    with guest.watch(replace(watch, max_queued_bytes=100_000)) as stream:
        await stream.info()
        for name in names:
            (root / name).symlink_to("x")
        await guest.ping()
        assert await fails(read()) == WATCH_OVERFLOW
    assert seen == names[: len(seen)] != []


async def test_limits(guest, watch, root):
    assert await fails(guest.add_watcher("w", replace(watch, max_directories=2))) == TOO_MANY_DIRECTORIES
    await guest.add_watcher("w", replace(watch, max_directories=3))
    await guest.add_watcher("small", replace(watch, max_queued_bytes=20))
    third = replace(watch, max_watchers=2)
    assert await fails(guest.watch(third).info()) == TOO_MANY_WATCHERS
    (root / ("x" * 20)).mkdir()
    assert await fails(changes(guest)) == TOO_MANY_DIRECTORIES
    assert await fails(changes(guest, "small")) == WATCH_OVERFLOW
    # Those that have failed make way, and so do streams that have ended.
    for _ in range(5):
        with guest.watch(third) as stream:
            await stream.info()
