import base64
import hashlib
import os

import httpx
import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    Template,
    TimeoutException,
)

from hostagent.envd.call import envelope
from ramet.blame import blame_of
from tests.e2e.helpers import fork, out


def test_output_streams_while_the_command_runs(sandbox):
    process = sandbox.commands.run("echo first; read; echo oops >/dev/stderr; exit 3", background=True, stdin=True)
    errors = []
    with pytest.raises(CommandExitException) as failure:
        process.wait(on_stdout=lambda _: process.send_stdin("go\n"), on_stderr=errors.append)
    assert (failure.value.exit_code, failure.value.stdout, errors) == (3, "first\n", ["oops\n"])


def test_directory_user_and_variables(ramet):
    sandbox = Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    sandbox.files.make_dir("sub")
    assert out(sandbox, "pwd; id -Gn") == "/home/user\nuser sudo"
    assert [out(sandbox, "pwd", cwd=cwd) for cwd in ("/tmp", "sub", "~/sub")] == ["/tmp", *["/home/user/sub"] * 2]
    assert out(sandbox, "echo $UID $HOME $PWD", user="root") == "0 /root /root"
    assert out(sandbox, "echo $A $B ${PATH##*:}", envs={"B": "command", "PATH": "/bin:/own"}) == "sandbox command /own"


def test_a_command_that_cannot_start_says_why(sandbox):
    with pytest.raises(InvalidArgumentException, match="/no/where: no such file"):
        out(sandbox, "true", cwd="/no/where")
    with pytest.raises(AuthenticationException, match="ghost: no such user"):
        out(sandbox, "true", user="ghost")
    with pytest.raises(InvalidArgumentException, match="argument list too long"):
        out(sandbox, "#" * 200_000)
    with pytest.raises(InvalidArgumentException, match="NUL"):
        out(sandbox, "echo \0")
    with pytest.raises(InvalidArgumentException, match="envs"):
        out(sandbox, "true", envs={"A=B": "c"})


def test_stdin_takes_bytes_streams_and_an_end(sandbox):
    data = os.urandom(1_000_000)
    process = sandbox.commands.run("sha256sum", background=True, stdin=True)
    process.send_stdin(data[:600_000])
    sandbox.commands.stream_input(process.pid, [data[600_000:800_000], data[800_000:]])
    process.close_stdin()
    assert process.wait().stdout.split()[0] == hashlib.sha256(data).hexdigest()
    assert out(sandbox, "cat") == ""
    with pytest.raises(InvalidArgumentException, match="stdin=True"):
        sandbox.commands.run("sleep 100", background=True).send_stdin("x")


def test_list_and_kill(sandbox):
    process = sandbox.commands.run("sleep 100", background=True, envs={"A": "b"}, cwd="/tmp")
    (info,) = sandbox.commands.list()
    assert (info.pid, info.cmd, info.args[-1]) == (process.pid, "/bin/bash", "sleep 100")
    assert (info.envs, info.cwd, process.kill()) == ({"A": "b"}, "/tmp", True)
    with pytest.raises(CommandExitException) as failure:
        process.wait()
    assert (failure.value.exit_code, failure.value.error) == (-1, "signal: killed")
    assert (sandbox.commands.list(), process.kill()) == ([], False)
    with pytest.raises(NotFoundException, match="pid 99999"):
        sandbox.commands.connect(99999)


def test_a_timeout_ends_the_command_but_not_one_that_was_only_listened_to(sandbox):
    with pytest.raises(TimeoutException):
        out(sandbox, "sleep 100", timeout=1)
    process = sandbox.commands.run("sleep 100", background=True, timeout=0)
    with pytest.raises(TimeoutException):
        sandbox.commands.connect(process.pid, timeout=1).wait()
    assert [info.pid for info in sandbox.commands.list()] == [process.pid]


def test_reconnecting_gives_what_was_missed_and_the_end(sandbox):
    process = sandbox.commands.run("read; echo missed; touch printed; read; echo heard", background=True, stdin=True)
    process.disconnect()
    out(sandbox, "sleep 0.5")
    process.send_stdin("\n")
    out(sandbox, "until [ -e printed ]; do sleep 0.1; done")
    listeners = [Sandbox.connect(sandbox.sandbox_id).commands.connect(process.pid) for _ in range(2)]
    process.send_stdin("\n")
    assert [listener.wait().stdout for listener in listeners] == ["missed\nheard\n", "heard\n"]


def test_an_end_that_the_command_did_not_choose_names_its_cause(sandbox):
    hog = "python3 -c '[b\"x\" * (n << 20) for n in range(99)]'"
    for command, status in [(hog, "signal: killed"), (f"{hog}; exit $?", "exit status 137")]:
        with pytest.raises(CommandExitException) as failure:
            out(sandbox, command, timeout=0)
        assert failure.value.error == f"{status}: the sandbox ran out of memory [workload:out_of_memory]"
    with pytest.raises(CommandExitException) as failure:
        out(sandbox, "kill -9 $$")
    assert failure.value.error == "signal: killed"
    process = sandbox.commands.run("sleep 100", background=True, timeout=2)
    process.disconnect()
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.connect(process.pid).wait()
    assert blame_of(failure.value.error) == ("workload", "deadline_exceeded")


def test_variables_outlast_a_profile_and_any_shell_will_do(ramet):
    sandbox = Sandbox.create(envs={"PATH": "/venv/bin:/usr/bin:/bin", "A": "sandbox"})
    sandbox.files.write("/etc/profile.d/0.sh", "PATH=/usr/local/bin:/usr/bin:/bin; export A=profile", user="root")
    show, path = "echo $0 $A $PATH", "/home/user/.local/bin:/venv/bin:/usr/bin:/bin"
    assert out(sandbox, show) == f"/bin/bash sandbox {path}"
    assert out(sandbox, "id -u; id -G; pwd", user="4321:users").split() == ["4321", "100", "/"]
    assert out(sandbox, "pwd", user="nobody") == "/"
    sandbox.files.remove("/bin/bash")
    assert out(sandbox, show, envs={"A": "command"}) == f"/bin/sh command {path}"
    sandbox.files.remove("/bin/sh")
    with pytest.raises(InvalidArgumentException, match=r"neither /bin/bash nor /bin/sh.*workload:no_shell"):
        out(sandbox, "true")
    assert out(sandbox, "print(1)", shell=["python3", "-c"]) == "1"


def read_until(terminal, wanted):
    screen = b""
    for _, _, data in terminal:
        screen += data
        if wanted in screen:
            return screen
    raise AssertionError(screen)


def test_a_terminal_goes_on_in_a_fork_and_after_a_pause(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    pid = terminal.pid
    sandbox.pty.send_stdin(pid, b"n=41; stty size; stat -c %U:%a $(tty)\n")
    assert b"24 80\r\n" in read_until(terminal, b"user:620")
    (child,) = fork(sandbox)
    child.pty.resize(pid, PtySize(rows=50, cols=132))
    child.pty.send_stdin(pid, b"echo $((n + 1)) $(stty size); touch printed\n")
    out(child, "until [ -e printed ]; do sleep 0.1; done")
    child.pause()
    again = child.connect().pty.connect(pid)
    child.pty.stream_input(pid, ["exit ", "3\n"])
    screen = []
    with pytest.raises(CommandExitException) as failure:
        again.wait(on_pty=screen.append)
    assert (failure.value.exit_code, b"42 50 132\r\n" in b"".join(screen)) == (3, True)

    sandbox.pty.send_stdin(pid, b"sh -c 'echo $((6 * 7))s; exec sleep 100'\n")
    read_until(terminal, b"42s")
    sandbox.pty.send_stdin(pid, b"\x03")
    read_until(terminal, b"$ ")
    sandbox.pty.send_stdin(pid, b"echo status $?\n")
    read_until(terminal, b"status 130")
    with pytest.raises(InvalidArgumentException, match="Ctrl"):
        sandbox.commands.close_stdin(pid)
    assert (sandbox.pty.kill(pid), out(sandbox, "pgrep -c -t pts/0 || true"), sandbox.pty.kill(pid)) == (
        True,
        "0",
        False,
    )


def test_a_pause_loses_no_output(sandbox):
    process = sandbox.commands.run(
        "n=0; until [ -e stop ]; do echo $((++n)); read -t 0.002; done; exit 6", background=True, stdin=True, timeout=0
    )
    heard = [next(iter(process))[0]]
    sandbox.pause()
    with pytest.raises(TimeoutException, match="workload:sandbox_paused"):
        process.wait(on_stdout=heard.append)
    sandbox.connect().files.write("stop", "")
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.connect(process.pid).wait(on_stdout=heard.append)
    numbers = list(map(int, "".join(heard).split()))
    assert (numbers, failure.value.exit_code) == (list(range(1, len(numbers) + 1)), 6)


def test_what_other_sdks_send(ramet, sandbox):
    """No stdin field, fields of the future, and a signal by its number."""
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    script = "trap 'echo terminated; exit' TERM; echo ready; while :; do read; done"
    start = {"process": {"cmd": "/bin/bash", "args": ["-c", script], "later": 1}, "tag": "t", "later": {}}
    with httpx.stream(
        "POST",
        f"{ramet.url}/process.Process/Start",
        headers=headers | {"Content-Type": "application/connect+json"},
        content=envelope(start),
        timeout=60,
        trust_env=False,
    ) as response:
        heard, chunks = b"", response.iter_bytes()
        while base64.b64encode(b"ready\n") not in heard:
            heard += next(chunks)
        for rpc, body in [("SendInput", {"input": {"stdin": "Cg=="}}), ("SendSignal", {"signal": 15})]:
            assert (
                ramet.http("POST", f"/process.Process/{rpc}", headers, json={"process": {"tag": "t"}} | body).json()
                == {}
            )
        assert base64.b64encode(b"terminated\n") in b"".join(chunks)


@pytest.mark.slow
def test_the_name_that_old_sdks_send_means_the_default_user_where_there_is_no_such_account(ramet):
    Template.build(Template().from_template("base").set_user("root").set_workdir("/srv"), "rooted")
    sandbox = Sandbox.create("rooted")
    assert out(sandbox, "id -un; pwd", user="user").split() == ["user", "/srv"]
    out(sandbox, "sed -i /^user:/d /etc/passwd")
    assert out(sandbox, "id -un", user="user") == "root"
    assert sandbox.files.write("file", "x", user="user").path == "/root/file"
    sandbox.kill()
    Template.delete("rooted")


def test_git_helpers(sandbox):
    git, origin, work, copy = sandbox.git, "/tmp/origin.git", "/tmp/work", "/tmp/a copy"
    git.init(origin, bare=True, initial_branch="main")
    git.init(work, initial_branch="main")
    git.configure_user("Test", "test@example.com")
    git.remote_add(work, "origin", origin)
    sandbox.files.write(f"{work}/file", "first")
    assert [file.name for file in git.status(work).file_status] == ["file"]
    git.add(work)
    git.commit(work, "It's the first")
    git.push(work, remote="origin", branch="main")
    git.clone(origin, copy)
    sandbox.files.write(f"{work}/file", "second")
    git.add(work)
    git.commit(work, "Second")
    git.push(work)
    git.pull(copy)
    git.create_branch(copy, "topic")
    assert (sandbox.files.read(f"{copy}/file"), git.branches(copy).current_branch) == ("second", "topic")
    git.reset(copy, mode="hard", target="HEAD~")
    assert (sandbox.files.read(f"{copy}/file"), git.remote_get(copy, "origin")) == ("first", origin)
