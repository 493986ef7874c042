import hashlib
import os

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    Sandbox,
    TimeoutException,
)

from tests.e2e.helpers import out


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
