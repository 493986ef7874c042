"""What a harness does with the Python SDK 2.0.0. test_clients.py runs this with that release on its path."""

import asyncio
import time
from importlib.metadata import version

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FilesystemEventType,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

assert version("e2b") == "2.0.0"


def eventually(condition):
    while not (result := condition()):
        time.sleep(0.1)
    return result


sandbox = Sandbox.create(metadata={"client": "old sdk"}, envs={"WORD": "old"}, timeout=600)
listed = Sandbox.list(SandboxQuery(metadata={"client": "old sdk"})).next_items()
assert [info.sandbox_id for info in listed] == [sandbox.sandbox_id]
before = sandbox.get_info().end_at
sandbox.set_timeout(1200)
assert sandbox.get_info().end_at > before

assert sandbox.commands.run("echo $WORD $USER").stdout == "old user\n"
with pytest.raises(CommandExitException) as failed:
    sandbox.commands.run("echo no >&2; exit 3")
assert (failed.value.exit_code, failed.value.stderr) == (3, "no\n")
reader = sandbox.commands.run("head -n1", background=True)
sandbox.commands.send_stdin(reader.pid, "line\n")
assert reader.wait().stdout == "line\n"
with pytest.raises(TimeoutException):
    sandbox.commands.run("sleep 100", timeout=1)

assert sandbox.files.make_dir("site")
watch = sandbox.files.watch_dir("site")
sandbox.files.write("site/index.html", "served")
event = eventually(watch.get_new_events)[0]
assert (event.name, event.type) == ("index.html", FilesystemEventType.CREATE)
watch.stop()
httpx.post(sandbox.upload_url("upload"), files={"file": b"\0\1"}).raise_for_status()
assert sandbox.files.rename("upload", "site/data").path == "/home/user/site/data"
assert [entry.name for entry in sandbox.files.list("site")] == ["data", "index.html"]
assert (
    sandbox.files.read("site/data", format="bytes") == httpx.get(sandbox.download_url("site/data")).content == b"\0\1"
)
sandbox.files.remove("site/data")
with pytest.raises(NotFoundException):
    sandbox.files.read("site/data")

terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=80)), []
sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
terminal.wait(on_pty=screen.append)
assert b"30 100" in b"".join(screen)

server = sandbox.commands.run("exec python3 -m http.server -d site 8000", background=True, timeout=0)
site = f"https://{sandbox.get_host(8000)}"
eventually(lambda: httpx.get(site, timeout=60).text == "served")
assert eventually(sandbox.get_metrics)[0].mem_total > 0

sandbox.beta_pause()
assert (sandbox.get_info().state, sandbox.is_running()) == (SandboxState.PAUSED, False)
sandbox = Sandbox.connect(sandbox.sandbox_id)
assert httpx.get(site, timeout=60).text == "served"
assert server.pid in [process.pid for process in sandbox.commands.list()]
assert sandbox.commands.kill(server.pid)
assert (sandbox.kill(), sandbox.kill(), sandbox.is_running()) == (True, False, False)


async def without_a_token():
    async with await AsyncSandbox.create(secure=False) as open_to_all:
        await open_to_all.files.write("file", "async")
        assert (await open_to_all.commands.run("cat file")).stdout == "async"


asyncio.run(without_a_token())
