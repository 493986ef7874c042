import io
import os
from datetime import UTC, datetime

import pytest
from e2b import AuthenticationException, FileNotFoundException, FileType, InvalidArgumentException

from tests.e2e.helpers import out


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
