import asyncio
import io
import os
import re
from datetime import UTC, datetime

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    Sandbox,
    SandboxException,
)

from ramet.blame import blame_of
from tests.e2e.helpers import fork, out


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_write_and_read(sandbox, options):
    data = os.urandom(300_000) + b"\r\n--" + bytes(2_000_000)
    info = sandbox.files.write("new/dir/blob", data, **options)
    assert (info.name, info.path) == ("blob", "/home/user/new/dir/blob")
    assert sandbox.files.read("~/new/dir/blob", format="bytes") == data
    assert b"".join(sandbox.files.read(info.path, format="stream")) == data
    sandbox.files.write(info.path, io.StringIO("shorter, ünïcode"), **options)
    assert sandbox.files.read(info.path) == "shorter, ünïcode"
    assert out(sandbox, "stat -c %U:%a new new/dir/blob").split() == ["user:755", "user:644"]


def test_write_many_with_awkward_names(sandbox):
    names = ["plain", "/tmp/abs/olute", 'qu"ote', "back\\slash", "ü ñ 日本", "semi;colon", "100%", "new\nline", "empty"]
    files = [{"path": name, "data": "" if name == "empty" else name} for name in names]
    written = sandbox.files.write_files(files)
    assert [info.name for info in written] == [name.rpartition("/")[2] for name in names]
    assert [sandbox.files.read(name) for name in names] == [file["data"] for file in files]


def test_list_and_info(sandbox):
    sandbox.files.write("/tmp/t/dir/file", "12345", user="root")
    out(sandbox, "cd /tmp/t; ln -s dir link; ln -s nowhere dangling", user="root")
    assert [(entry.path, entry.type) for entry in sandbox.files.list("/tmp/t/", depth=2)] == [
        ("/tmp/t/dangling", FileType.SYMLINK),
        ("/tmp/t/dir", FileType.DIR),
        ("/tmp/t/dir/file", FileType.FILE),
        ("/tmp/t/link", FileType.SYMLINK),
    ]
    info = sandbox.files.get_info("/tmp/t/dir/file")
    assert (info.size, info.mode, info.permissions, info.owner, info.group) == (5, 0o644, "-rw-r--r--", "root", "root")
    assert abs((datetime.now(UTC) - info.modified_time).total_seconds()) < 600
    assert sandbox.files.get_info("/tmp/t/link").symlink_target == "/tmp/t/dir"
    assert "MemTotal" in sandbox.files.read("/proc/meminfo")


def test_make_rename_and_remove(sandbox):
    files = sandbox.files
    assert (files.make_dir("a/b"), files.make_dir("a/b"), files.exists("a/b")) == (True, False, True)
    files.write("a/b/c", "x")
    assert files.rename("a", "moved/here").path == "/home/user/moved/here"
    assert (files.exists("a"), files.read("moved/here/b/c"), files.exists("moved/here/b/c/d")) == (False, "x", False)
    files.remove("moved")
    files.remove("moved")
    assert not files.exists("moved")


def test_errors_name_their_cause(sandbox):
    files = sandbox.files
    files.write("file", "kept")
    for call in (files.read, files.get_info, files.list, lambda path: files.rename(path, "x")):
        with pytest.raises(FileNotFoundException, match="/home/user/missing"):
            call("missing")
    for call, cause in [
        (lambda: files.read("/tmp"), "is a directory"),
        (lambda: files.write("/tmp", "x" * 3_000_000), "is a directory"),
        (lambda: files.read("/dev/zero"), "not a regular file"),
        (lambda: files.make_dir("file"), "not a directory"),
        (lambda: files.list("file"), "not a directory"),
        (lambda: files.remove(""), "path"),
        (lambda: files.write_files([{"path": "twice", "data": "x"}] * 2), "twice"),
    ]:
        with pytest.raises(InvalidArgumentException, match=cause):
            call()
    with pytest.raises(AuthenticationException, match="no such user"):
        files.write("file", "x", user="ghost")
    assert files.read("file") == "kept"


def test_metadata(sandbox):
    files, metadata = sandbox.files, {"author": "a b", "empty": ""}
    written = files.write_files([{"path": name, "data": "x"} for name in ("d/a", "d/b")], metadata=metadata)
    assert [info.metadata for info in [*written, *files.list("d"), files.rename("d/a", "d/c")]] == [metadata] * 5
    assert files.write("d/b", "kept", metadata={"Other": "1"}, gzip=True).metadata == {"other": "1"}
    out(sandbox, """python3 -c 'import os; [os.setxattr("d/b", k, b"2") for k in ("user.e2b.own", "user.hidden")]'""")
    with pytest.raises(InvalidArgumentException, match="4096"):
        files.write("d/b", "lost", metadata={"big": "x" * 4090})
    assert (files.read("d/b"), files.get_info("d/b").metadata) == ("kept", {"other": "1", "own": "2"})
    assert (files.write("d/b", "").metadata, files.get_info("d/b").metadata, files.read("d/b")) == (None, None, "")


def fetch(url, method="GET", **options):
    return httpx.request(method, url, trust_env=False, timeout=60, **options)


def test_ranges_and_compression(sandbox):
    data = os.urandom(1000) * 700
    sandbox.files.write("ü.png", data)
    url, size = sandbox.download_url("ü.png"), len(data)
    for wanted, first, last in [
        ("0-0", 0, 0),
        ("5-400000", 5, 400_000),
        ("9-", 9, size - 1),
        ("-3", size - 3, size - 1),
    ]:
        part = fetch(url, headers={"Range": f"bytes={wanted}"})
        assert (part.status_code, part.headers["content-range"]) == (206, f"bytes {first}-{last}/{size}")
        assert part.content == data[first : last + 1]
    past = fetch(url, headers={"Range": f"bytes={size}-"})
    assert (past.status_code, past.headers["content-range"]) == (416, f"bytes */{size}")
    for wanted in ("bytes=0-9999999", "bytes=-9999999", "bytes=5-1", "bytes=0-1,4-5", "nonsense"):
        assert fetch(url, headers={"Range": wanted}).content == data
    head = fetch(url, "HEAD").headers
    assert (head["content-length"], head["content-type"]) == (str(size), "image/png")
    packed = fetch(url, headers={"Accept-Encoding": "gzip"})
    assert (packed.content, packed.num_bytes_downloaded < size // 10) == (data, True)
    assert sandbox.files.read("ü.png", format="bytes", gzip=True) == data
    assert sandbox.files.read("/sys/class/net/lo/mtu") == "65536\n"


def test_a_signed_url_allows_one_thing_in_one_sandbox(sandbox):
    (child,) = fork(sandbox)
    root = ("root", "")
    for target, name in ((sandbox, "parent"), (child, "child")):
        url = target.upload_url("a b+c", use_signature_expiration=600)
        assert (
            fetch(url, "POST", data={"note": "x"}, files={"file": name}, auth=root).json()[0]["path"]
            == "/home/user/a b+c"
        )
    url = sandbox.download_url("a b+c", "user", 600)
    assert [fetch(url).text, fetch(child.download_url("a b+c")).text] == ["parent", "child"]
    for refused in (
        fetch(url, "POST", files={"file": "x"}),
        fetch(url, headers={"E2b-Sandbox-Id": child.sandbox_id}),
        fetch(url.replace("username=user", "username=root")),
        fetch(url.replace("path=", "path=x")),
        fetch(url.replace("expiration=", "expiration=1")),
        fetch(url.partition("&signature")[0]),
    ):
        assert (refused.status_code, blame_of(refused.json()["message"])) == (401, ("workload", "unauthenticated"))
    late = fetch(sandbox.download_url("a b+c", use_signature_expiration=-120))
    assert (late.status_code, late.json()) == (401, {"code": 401, "message": "signature is already expired"})


def test_a_watcher_goes_on_after_a_pause(sandbox):
    files = sandbox.files
    files.make_dir("w/sub")
    watcher = files.watch_dir("w", recursive=True, include_entry=True)
    files.write("w/sub/a", "12345")
    sandbox.pause()
    sandbox.connect()
    files.remove("w/sub/a")
    events = watcher.get_new_events()
    assert [(event.name, event.type.value) for event in events] == [
        ("sub/a", kind) for kind in ("create", "chmod", "write", "remove")
    ]
    assert (events[2].entry.size, events[2].entry.path, events[3].entry) == (5, "/home/user/w/sub/a", None)
    watcher.stop()
    with pytest.raises(NotFoundException, match="no such watcher"):
        watcher.stop()
    with pytest.raises(FileNotFoundException, match="missing"):
        files.watch_dir("missing")
    with pytest.raises(InvalidArgumentException, match="not a directory"):
        files.watch_dir("/etc/passwd")


async def test_a_watch_streams_until_its_sandbox_is_killed(ramet):
    sandbox, heard = await AsyncSandbox.create(), asyncio.Queue()
    await sandbox.files.watch_dir("/tmp", heard.put_nowait, on_exit=heard.put_nowait, recursive=True)
    await sandbox.commands.run("mkdir -p /tmp/a/b")
    assert [(await heard.get()).name for _ in range(2)] == ["a", "a/b"]
    await sandbox.kill()
    while not isinstance(ending := await heard.get(), Exception):
        pass
    assert re.search("sandbox was killed or reached its end of life.*workload:sandbox_killed", str(ending))


@pytest.mark.slow
def test_a_refusal_names_its_limit(own_ramet):
    limits = ("max_message_mb", "max_listing_mb", "max_upload_files", "max_watchers", "max_watched_directories")
    own_ramet(watch_queue_kb=1, **dict.fromkeys(limits, 1))
    sandbox = Sandbox.create()
    files = sandbox.files

    def refused(setting, call, *arguments, **options):
        with pytest.raises(SandboxException, match=f"RAMET_{setting}"):
            call(*arguments, **options)

    refused("MAX_MESSAGE_MB", sandbox.commands.send_stdin, 1, bytes(1 << 20))
    refused("MAX_LISTING_MB", files.list, "/usr", depth=20)
    refused("MAX_UPLOAD_FILES", files.write_files, [{"path": name, "data": ""} for name in "ab"])
    refused("MAX_WATCHED_DIRECTORIES", files.watch_dir, "/etc", recursive=True)
    watcher = files.watch_dir("/tmp")
    refused("MAX_WATCHERS", files.watch_dir, "/etc")
    out(sandbox, "touch /tmp/{1..100}")
    refused("WATCH_QUEUE_KB", watcher.get_new_events)
