"""`ramet create`, `exec`, `cp` and the rest, as a person or a script runs them, against real VMs."""

import fcntl
import json
import os
import pty
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager

import pytest
from e2b import Sandbox, Template

from ramet.ids import new_id
from tests import oci
from tests.e2e.catalogue import SMALL
from tests.e2e.helpers import count, listed, out, start_counter
from tests.registry import Registry
from tests.server import eventually

RAMET = [sys.executable, "-m", "ramet"]


def run(*arguments, status=0, **options):
    options = options if "input" in options else {"stdin": subprocess.DEVNULL} | options
    done = subprocess.run([*RAMET, *map(str, arguments)], capture_output=True, timeout=300, **options)
    assert (done.returncode, b"Traceback" in done.stderr) == (status, False), done.stderr.decode()
    return done


def say(*arguments, **options):
    return run(*arguments, **options).stdout.decode().strip()


def objects(*arguments):
    return [json.loads(line) for line in say(*arguments, "--json").splitlines()]


@contextmanager
def started(*arguments, **options):
    # A shell gives a background job an ignored SIGINT, which its children would inherit.
    command = ["env", "--default-signal=INT", *RAMET, *arguments]
    with subprocess.Popen(command, **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_sandboxs_life_from_create_to_kill(ramet):
    parent = say("create", "--timeout", "1h30m", "-e", "GREETING=hello", "-m", "note=a&b \x1b[2J")
    children = say("fork", parent, "-n", 2).split()
    assert say("exec", children[0], "echo $GREETING") == "hello"
    run("pause", parent)
    table = say("ls", "-m", "note=a&b \x1b[2J")
    assert (len(table.splitlines()), "\x1b" in table, "note=a&b \\x1b[2J" in table) == (4, False, True)
    assert {each["sandboxID"]: each["state"] for each in objects("ls")}[parent] == "paused"
    assert f"ramet resume {parent}" in run("exec", parent, "true", status=125).stderr.decode()
    run("resume", parent)
    run("timeout", parent, "2d")
    assert (Sandbox.get_info(parent).end_at - Sandbox.get_info(parent).started_at).days == 2
    run("mark", children[1], "--reward", "0.75", "--label", "try=2")

    assert b"nosuch was not found" in run("kill", "nosuch", *children, status=1).stderr
    assert listed() == [parent]
    lines = say("tree", parent).splitlines()
    assert [line[:3] for line in lines[2:]] == ["|- ", "`- "]
    assert next(line for line in lines if children[1] in line).split()[-2:] == ["0.75", "try=2"]


def test_exec_passes_bytes_streams_and_statuses_through_unchanged(sandbox):
    name, data = sandbox.sandbox_id, os.urandom(700_000)
    done = run("exec", name, "cat; echo problem >&2; exit 42", input=data, status=42)
    assert (done.stdout == data, done.stderr) == (True, b"problem\n")
    assert (
        say("exec", "-u", "root", "-w", "/etc", name, "--", "sh", "-c", 'echo "$0" $PWD $(id -u)', "a 'b")
        == "a 'b /etc 0"
    )
    run("exec", name, "kill -TERM $$", status=143)
    run("exec", "--timeout", "1", name, "sleep 60", status=124)
    with started("exec", name, "echo up; sleep 600") as process:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    eventually(lambda: not sandbox.commands.list(), "the command to be killed")

    out(sandbox, r"printf 'a\033]0;title\007b\n'")
    log = say("logs", name)
    assert ("\x1b" in log, "| a\\x1b]0;title\\x07b" in log, "exit_code=42" in log) == (False, True, True)
    assert [each["kind"] for each in objects("audit", "--sandbox", name, "--last", 1)] == ["command"]
    assert say("audit", "--csv", "--sandbox", name, "--kind", "created", "--since", "1h").count("\n") == 1


def test_a_shell_has_a_terminal_that_follows_ours(sandbox):
    ours, theirs = pty.openpty()
    before, seen = termios.tcgetattr(theirs), bytearray()

    def expect(text):
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen.extend(os.read(ours, 4096))

    def sized(rows, columns):
        os.write(ours, b"stty size\n")
        while select.select([ours], [], [], 0.5)[0]:
            seen.extend(os.read(ours, 4096))
        return b"%d %d" % (rows, columns) in seen

    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 31, 101, 0, 0))
    with started("shell", sandbox.sandbox_id, stdin=theirs, stdout=theirs) as process:
        expect(b"$ ")
        os.write(ours, b"sh -c 'stty size; exec sleep 600'\n")
        expect(b"31 101")
        os.write(ours, b"\x03")
        expect(b"^C")
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        process.send_signal(signal.SIGWINCH)
        eventually(lambda: sized(40, 120))
        os.write(ours, b"exit 9\n")
        assert process.wait(60) == 9
    assert termios.tcgetattr(theirs) == before
    os.close(ours), os.close(theirs)


def described(root):
    def describe(path):
        return (
            path.readlink() if path.is_symlink() else path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o111)
        )

    return {path.relative_to(root): describe(path) for path in root.rglob("*")}


def test_cp_brings_a_tree_back_as_it_went_in(sandbox, tmp_path):
    tree, name = tmp_path / "tree", sandbox.sandbox_id
    (tree / "empty").mkdir(parents=True)
    (tree / "a b").mkdir()
    (tree / "a b/données").write_bytes(os.urandom(1_000_000))
    (tree / "tool").write_text("#!/bin/sh\necho ran")
    (tree / "tool").chmod(0o755)
    (tree / "link").symlink_to("a b/données")
    run("cp", tree, f"{name}:")
    assert out(sandbox, "tree/tool") == "ran"
    run("cp", f"{name}:tree", tmp_path / "back")
    assert described(tmp_path / "back") == described(tree)

    # A link that one copy brought must not lead the next one astray.
    (outside := tmp_path / "outside").mkdir()
    out(sandbox, f"mkdir trap; ln -s {outside} trap/way")
    run("cp", f"{name}:trap", tmp_path)
    out(sandbox, "rm trap/way; mkdir trap/way; touch trap/way/planted")
    assert b"through a link" in run("cp", f"{name}:trap", tmp_path, status=1).stderr
    assert b"nothing" in run("cp", f"{name}:nothing", tree / "tool", status=1).stderr
    assert (list(outside.iterdir()), (tree / "tool").read_text()[:2]) == ([], "#!")


def test_a_relative_path_starts_where_commands_run_in_both_directions(ramet):
    Template.build(Template().from_template("base").set_workdir("/var/tmp"), "elsewhere")
    sandbox = Sandbox.create("elsewhere")
    name = sandbox.sandbox_id
    run("cp", "-", f"{name}:same", input=b"at work")
    run("cp", "-", f"{name}:~/same", input=b"at home")
    assert out(sandbox, "cat /var/tmp/same /home/user/same") == "at workat home"
    assert [say("cp", f"{name}:{path}", "-") for path in ("same", "~/same")] == ["at work", "at home"]


def test_port_forward_carries_plain_tcp_with_a_half_close(ramet, sandbox):
    server = """
import socket
listener = socket.create_server(("127.0.0.1", 7000))
print(flush=True)
while True:
    with listener.accept()[0] as peer:
        peer.sendall(b"hello")
        peer.sendall(peer.makefile("rb").read()[::-1])
"""
    sandbox.files.write("server.py", server)
    next(iter(sandbox.commands.run("python3 server.py", background=True, timeout=0)))
    with started("port-forward", sandbox.sandbox_id, "0:7000", "0:7001", stderr=subprocess.PIPE) as process:
        port, closed = (int(process.stdout.readline().split()[0].split(b":")[1]) for _ in range(2))
        for data in (os.urandom(2_000_000), b""):
            with socket.create_connection(("127.0.0.1", port), 60) as peer, peer.makefile("rb") as answer:
                assert answer.read(5) == b"hello"
                peer.sendall(data)
                peer.shutdown(socket.SHUT_WR)
                assert answer.read() == data[::-1]
        with socket.create_connection(("127.0.0.1", closed), 60) as peer:
            assert peer.recv(1) == b""
        assert b"nothing listens on 7001" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (0, b"")
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "Connection": "upgrade", "Upgrade": "websocket"}
    assert ramet.http("GET", "/ramet/v1/ports/7000", headers).status_code == 401


def test_snapshots_are_shown_as_a_tree_and_runs_are_checkpointed_and_killed(ramet):
    name = new_id("run-")
    sandbox = Sandbox.connect(say("create", "--run", name))
    start_counter(sandbox)
    for snapshot in ("trunk", "left"):
        run("snapshots", "create", sandbox.sandbox_id, snapshot)
    run("rollback", sandbox.sandbox_id, "trunk")
    sandbox.create_snapshot("right")
    drawn = [line.partition(":")[0] for line in say("snapshots", "ls").splitlines()[1:]]
    assert drawn == ["default/trunk", "|- default/left", "`- default/right"]
    run("snapshots", "rm", "left", "right", "trunk")

    assert "1 of 5" in say("runs", "open", name, "--sandboxes", 5, "--lease", "1h", "--on-expiry", "kill")
    run("runs", "checkpoint", name, "c1")
    assert count(sandbox) == 1
    assert [each["restored_as"] for each in objects("runs", "restore", name, "c1")] == [sandbox.sandbox_id]
    assert count(sandbox.connect()) == 1
    assert objects("runs", "kill", name)[0]["usage"]["running"] == 0
    assert say("runs", "show", name).splitlines()[-1].split()[:2] == ["c1", "1"]
    run("runs", "rm", name)
    assert (name in say("runs", "ls"), listed(), Sandbox.list_snapshots().next_items()) == (False, [], [])


def test_templates_are_pulled_built_from_a_dockerfile_listed_and_removed(own_ramet, tmp_path):
    with Registry(tmp_path / "registry") as registry:
        ramet = own_ramet(uplink="none", **SMALL, **registry.settings)
        image = registry.push("tools:1", oci.busybox())
        (context := tmp_path / "context").mkdir()
        (context / "greeting").write_text("hello")
        dockerfile = f"FROM {image}\r\nCOPY greeting /greeting\r\nRUN echo ' there' >>/greeting\r\n"
        (context / "Dockerfile").write_bytes(dockerfile.encode("utf-8-sig"))
        run("templates", "pull", image, "pulled")
        assert b"RUN echo" in run("templates", "build", "built", context).stderr
    assert say("exec", say("create", "built"), "cat /greeting") == "hello there"
    run("templates", "rm", "pulled")
    assert [each["aliases"] for each in objects("templates", "ls")] == [["base"], ["built"]]
    assert b"--file" in run("templates", "build", "other", tmp_path / "registry", status=1).stderr
    assert json.loads(ramet.cli("hosts", "ls", "--json").stdout)["sandboxes"] == 1


def test_completion_and_a_config_file_from_windows(ramet, sandbox, tmp_path):
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("E2B_", "RAMET_HOME"))}
    config = tmp_path / "config.toml"
    bare |= {"RAMET_CONFIG": str(config), "XDG_DATA_HOME": str(tmp_path)}
    text = f'# mine\r\napi_url = "{ramet.url}"\r\napi_key = "{ramet.variables["E2B_API_KEY"]}"\r\n'
    config.write_bytes(text.encode("utf-16"))
    assert say("ls", "-q", env=bare) == sandbox.sandbox_id
    asking = {
        "_RAMET_COMPLETE": "complete_bash",
        "COMP_WORDS": f"ramet kill {sandbox.sandbox_id[:3]}",
        "COMP_CWORD": "2",
    }
    assert say(env=bare | asking) == sandbox.sandbox_id
    config.write_bytes((text + "timout = 5\r\n").encode("utf-8-sig"))
    assert "line 4: there is no key 'timout'. Did you mean timeout?" in run("ls", env=bare, status=1).stderr.decode()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["timeout", "x", "soon"], "not a length of time"),
        (["cp", "a", "b"], "SANDBOX:PATH"),
        (["create", "-e", "hunter2"], "takes NAME=VALUE"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(arguments, said):
    told = run(*arguments, status=2, env=os.environ | {"COLUMNS": "200"}).stderr.decode()
    assert (said in told, "hunter2" in told) == (True, False)
