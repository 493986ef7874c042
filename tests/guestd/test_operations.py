import asyncio
import errno
import os
import pwd
import signal
import stat
from dataclasses import replace

import psutil
import pytest

from hostagent.guest.client import Selector
from hostagent.guest.frames import WINDOW, u32
from hostagent.guest.streams import NO_SUCH_USER, GuestError


async def fails(awaitable):
    with pytest.raises(GuestError) as failure:
        await awaitable
    return failure.value.number


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_a_command_gets_its_directory_and_variables_and_no_stray_descriptors(daemon, guest, tmp_path):
    command = daemon.command('pwd; echo "$USER ${#BIG}"; ls /proc/self/fd; echo oops >&2; exit 3', cwd=str(tmp_path))
    out, err, end = await daemon.finish(guest.spawn(replace(command, envs={**command.envs, "BIG": "x" * 100_000})))
    assert (out.decode().split(), err, end.code) == ([str(tmp_path), daemon.user, "100000", *"0123"], b"oops\n", 3)


async def test_a_command_that_cannot_start_says_why_and_is_not_listed(daemon, guest):
    command = daemon.command("true")
    assert await fails(guest.spawn(replace(command, user="nobody-at-all")).info()) == NO_SUCH_USER
    with pytest.raises(GuestError, match="/no/where: no such file"):
        await guest.spawn(replace(command, cwd="/no/where")).info()
    with pytest.raises(GuestError, match="no-such-program: no such file"):
        await guest.spawn(replace(command, arguments=["no-such-program"])).info()
    assert await guest.processes() == []


async def test_an_unread_listener_holds_up_its_own_process_only(daemon, guest):
    flood = guest.spawn(daemon.command("head -c 5000000 /dev/zero"))
    pid = (await flood.info()).u32()
    assert (await daemon.finish(guest.spawn(daemon.command("sleep 0.3; echo hi"))))[0] == b"hi\n"
    assert [process.pid for process in await guest.processes()] == [pid]
    assert (await daemon.finish(flood))[0] == bytes(5_000_000)


async def test_output_that_nobody_hears_is_bounded_and_its_end_is_kept(daemon, guest):
    exits, kept = [], 4 * WINDOW
    guest.on_exit = lambda pid, program, end: exits.append((pid, program, end.code))
    options = {"stdin": True, "tag": "counter", "note": "to be logged", "max_backlog_bytes": kept}
    with guest.spawn(daemon.command("read; seq 500000; exit 7", **options)) as stream:
        pid = (await stream.info()).u32()
    await guest.close_stdin(Selector(tag="counter"))
    await until(lambda: exits)
    out, _, end = await daemon.finish(guest.attach(Selector(pid)))
    assert b"".join(b"%d\n" % number for number in range(1, 500_001)).endswith(out)
    assert (kept - WINDOW < len(out) <= kept, end.code, exits) == (True, 7, [(pid, "/bin/bash", 7)])


async def test_only_so_many_ended_processes_are_remembered(daemon, guest):
    with guest.spawn(daemon.command("read; exit 5", stdin=True, tag="unheard")) as stream:
        await stream.info()
    await guest.close_stdin(Selector(tag="unheard"))
    pids = []
    for _ in range(140):
        stream = guest.spawn(replace(daemon.command(""), arguments=["true"]))
        pids.append((await stream.info()).u32())
        await daemon.finish(stream)
    assert await fails(guest.attach(Selector(pids[0])).info()) == errno.ESRCH
    assert (await daemon.finish(guest.attach(Selector(pids[-100]))))[2].code == 0
    assert (await daemon.finish(guest.attach(Selector(tag="unheard"))))[2].code == 5


@pytest.mark.parametrize("how", ["signal", "deadline"])
async def test_killing_a_command_kills_its_session_and_no_more(daemon, guest, how):
    script = "sleep 60 & a=$!; setsid sleep 60 & c=$!; set -m; sleep 60 & b=$!; sleep 0.2; echo $a $b $c; wait"
    stream = guest.spawn(daemon.command(script, timeout_ms=1500 if how == "deadline" else 0))
    same_group, own_group, own_session = map(int, (await stream.read())[1].split())
    try:
        if how == "signal":
            await guest.signal(Selector((await stream.info()).u32()), signal.SIGKILL)
        end = (await daemon.finish(stream))[2]
        assert (end.signal, end.timed_out) == (signal.SIGKILL, how == "deadline")
        await until(lambda: not is_alive(same_group) and not is_alive(own_group))
        assert is_alive(own_session)
    finally:
        os.kill(own_session, signal.SIGKILL)


async def test_input_to_a_process_without_stdin_fails(daemon, guest):
    stream = guest.spawn(daemon.command("exec sleep 60"))
    selector = Selector((await stream.info()).u32())
    assert await fails(guest.stdin(selector).finish()) == errno.EPIPE
    await guest.signal(selector, signal.SIGTERM)
    assert (await daemon.finish(stream))[2].signal == signal.SIGTERM
    assert await fails(guest.signal(selector, signal.SIGTERM)) == errno.ESRCH


@pytest.mark.parametrize("size", [0, 1, WINDOW, 3_000_001])
async def test_files_round_trip(daemon, guest, tmp_path, size):
    path, data = str(tmp_path / "new/parents/file"), os.urandom(size)
    for content in (b"longer than nothing", data):
        with guest.write_file(daemon.user, path) as file:
            await file.write(content)
            await file.finish()
    with guest.read_file(daemon.user, path) as file:
        assert b"".join([chunk async for chunk in file.chunks()]) == data


async def test_listing_is_depth_first_and_follows_no_links(daemon, guest, tmp_path):
    (tmp_path / "a/deep/deeper").mkdir(parents=True)
    (tmp_path / "b").symlink_to("a")
    (tmp_path / "c").symlink_to("nowhere")
    entries = await guest.list_directory(daemon.user, str(tmp_path), 2)
    assert [entry.path.removeprefix(f"{tmp_path}/") for entry in entries] == ["a", "a/deep", "b", "c"]
    assert (stat.S_ISDIR(entries[2].followed_mode), entries[2].target) == (True, str(tmp_path / "a"))
    assert (entries[3].followed_mode, entries[3].target, entries[3].owner) == (0, "nowhere", daemon.user)


async def test_a_listing_larger_than_a_window_arrives_whole(daemon, guest, tmp_path):
    for number in range(4000):
        (tmp_path / f"{number:0100}").touch()
    assert len(await guest.list_directory(daemon.user, str(tmp_path), 1)) == 4000


async def test_remove_is_recursive_and_follows_no_links(daemon, guest, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/file").touch()
    await guest.make_directory(daemon.user, str(tmp_path / "old/inner"))
    (tmp_path / "old/inner/link").symlink_to(tmp_path / "kept")
    await guest.move(daemon.user, str(tmp_path / "old"), str(tmp_path / "made/new"))
    for _ in range(2):
        await guest.remove(daemon.user, str(tmp_path / "made"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept"]


async def test_file_errors_name_their_cause(daemon, guest, tmp_path):
    user, directory, file = daemon.user, str(tmp_path), str(tmp_path / "file")
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "fifo")
    assert await fails(guest.read_file(user, directory).info()) == errno.EISDIR
    assert await fails(guest.write_file(user, directory).info()) == errno.EISDIR
    assert await fails(guest.read_file(user, f"{directory}/fifo").info()) == errno.ENXIO
    assert await fails(guest.write_file(user, f"{directory}/fifo").info()) == errno.ENXIO
    assert await fails(guest.make_directory(user, directory)) == errno.EEXIST
    assert await fails(guest.make_directory(user, file)) == errno.ENOTDIR
    assert await fails(guest.list_directory(user, file, 1)) == errno.ENOTDIR
    assert await fails(guest.move(user, f"{directory}/missing", f"{directory}/x/y")) == errno.ENOENT
    assert await fails(guest.stat(user, "/" + "x" * 100_000)) == errno.ENAMETOOLONG
    with guest.write_file(user, "/dev/full") as full:
        await full.write(b"x")
        assert await fails(full.finish()) == errno.ENOSPC


async def test_it_leaves_the_machine_alone_unless_it_is_init(guest):
    assert await fails(guest.sync()) == errno.EPERM
    assert await fails(guest.open(u32(999)).result()) == errno.ENOSYS


async def test_users_are_taken_as_docker_takes_them(daemon, guest):
    uid, unknown = os.getuid(), "1234567"
    assert (await guest.stat(f"{uid}:{os.getgid()}", "")).path == pwd.getpwuid(uid).pw_dir
    for user in (unknown, f"{unknown}:root", f"{unknown}:{unknown}"):
        assert (await guest.stat(user, "")).path == "/"
    for user in (f"{uid}:no-such-group", "no-such-user:0", "4294967296", "-1"):
        assert await fails(guest.stat(user, "")) == NO_SUCH_USER


async def test_chmod(daemon, guest, tmp_path):
    await guest.chmod(daemon.user, str(tmp_path), 0o751)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o751
    assert await fails(guest.chmod(daemon.user, str(tmp_path / "missing"), 0o751)) == errno.ENOENT


async def test_metrics_agree_with_psutil(guest):
    metrics = await guest.metrics()
    assert (metrics.memory_total, metrics.disk_total) == (psutil.virtual_memory().total, psutil.disk_usage("/").total)
    assert 0 < metrics.cpu_busy < metrics.cpu_total
    assert 0 < metrics.memory_used < metrics.memory_total
    assert 0 < metrics.memory_cache < metrics.memory_total
    assert 0 < metrics.disk_used < metrics.disk_total
