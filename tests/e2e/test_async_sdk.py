import asyncio

import pytest
from e2b import AsyncSandbox, CommandExitException, SandboxQuery, SandboxState, TimeoutException


async def out(sandbox, command, **options):
    return (await sandbox.commands.run(command, **options)).stdout.strip()


async def test_commands(ramet):
    sandbox = await AsyncSandbox.create(envs={"A": "1"})
    assert await out(sandbox, "echo $A $B $PWD $USER", envs={"B": "2"}, cwd="/tmp", user="root") == "1 2 /tmp root"
    heard = asyncio.Queue()
    process = await sandbox.commands.run("cat", background=True, stdin=True, on_stdout=heard.put_nowait)
    await process.send_stdin("one\n")
    assert await heard.get() == "one\n"
    await process.disconnect()
    process = await sandbox.commands.connect(process.pid)
    assert ([info.pid for info in await sandbox.commands.list()], await process.kill()) == ([process.pid], True)
    with pytest.raises(CommandExitException):
        await process.wait()
    with pytest.raises(TimeoutException):
        await out(sandbox, "sleep 100", timeout=1)


async def test_files(ramet):
    files = (await AsyncSandbox.create()).files
    await asyncio.gather(*(files.write(f"many/{n}", str(n)) for n in range(50)))
    await files.write_files([{"path": "a", "data": b"\0\1"}, {"path": "b", "data": "b"}])
    assert (len(await files.list("many")), await files.read("many/49")) == (50, "49")
    assert b"".join([chunk async for chunk in await files.read("a", format="stream")]) == b"\0\1"
    assert await files.make_dir("dir")
    await files.rename("a", "dir/a")
    assert (await files.get_info("dir/a")).size == 2
    await files.remove("dir")
    assert not await files.exists("dir/a")


async def test_lifecycle(ramet):
    sandbox = await AsyncSandbox.create(timeout=100, metadata={"kind": "async"})
    await sandbox.files.write("mark", "parent")
    await sandbox.set_timeout(200)
    snapshot = await sandbox.create_snapshot()
    copies = [*await sandbox.fork(count=2), await AsyncSandbox.create(snapshot.snapshot_id)]
    assert await asyncio.gather(*(out(copy, "cat mark") for copy in copies)) == ["parent"] * 3
    assert (await sandbox.pause(), await sandbox.is_running()) == (True, False)
    assert (await sandbox.get_info()).state == SandboxState.PAUSED
    assert len(await AsyncSandbox.list(SandboxQuery(metadata={"kind": "async"})).next_items()) == 3
    assert await (await AsyncSandbox.connect(sandbox.sandbox_id)).files.read("mark") == "parent"
    assert await sandbox.list_snapshots().next_items() == [snapshot]
    assert (await AsyncSandbox.delete_snapshot(snapshot.snapshot_id), await sandbox.kill()) == (True, True)
