"""E2B's other clients, unchanged, against real VMs. A scenario's failure is shown with its own line."""

import json
import os
import pty
import shutil
import subprocess
import sys
import termios
from pathlib import Path

from tests.server import eventually

HERE = Path(__file__).parent
# It only turns a hang into a message.
PATIENCE_S = 300


def run(command, environment, status=0, **options):
    options.setdefault("input", "")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def with_only_the_api_url(environment):
    rest = {name: value for name, value in environment.items() if name != "E2B_DOMAIN"}
    return rest | {"E2B_API_URL": f"https://api.{environment['E2B_DOMAIN']}"}


def test_the_python_sdk_2_0_needs_the_key_and_the_domain(by_domain, old_python_sdk):
    assert {name for name in by_domain if name.startswith("E2B_")} == {"E2B_API_KEY", "E2B_DOMAIN"}
    run([sys.executable, HERE / "old_sdk.py"], by_domain | {"PYTHONPATH": str(old_python_sdk)})


def test_the_current_python_sdk_needs_the_key_and_the_api_url(by_domain):
    run([sys.executable, HERE / "current_sdk.py"], with_only_the_api_url(by_domain))


def test_the_typescript_sdk_needs_the_key_and_the_api_url(by_domain, node_modules, tmp_path):
    (tmp_path / "node_modules").symlink_to(node_modules)
    run(["node", shutil.copy(HERE / "sdk.mjs", tmp_path)], with_only_the_api_url(by_domain), cwd=tmp_path)


def type_into(command, environment, keys):
    """Runs it on a terminal, types at the shell's first prompt, and returns the screen."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (31, 101))
    with subprocess.Popen(command, env=environment, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        try:
            while data := os.read(ours, 4096):
                screen += data
                if keys and b"$ " in screen:
                    keys = keys[os.write(ours, keys) :]
        except OSError:  # The terminal's other end has closed.
            process.wait(PATIENCE_S)
        finally:
            process.kill()
            os.close(ours)
    assert process.returncode == 0, screen
    return screen.decode()


def test_the_cli_manages_sandboxes(by_urls, node_modules):
    program = ["node", node_modules / "@e2b/cli/dist/index.js", "sandbox"]

    def e2b(*arguments, **options):
        return run([*program, *arguments], by_urls, cwd=by_urls["HOME"], **options)

    def listed(*filters):
        return [info["sandboxId"] for info in json.loads(e2b("list", "--format=json", *filters))]

    sandbox = e2b("create", "base", "--detach", "--timeout=600").strip()
    assert sandbox in listed()
    assert json.loads(e2b("info", sandbox, "--format=json"))["state"] == "running"
    as_root = ("--user=root", "--cwd=/tmp", "--env=WORD=cli")
    said = e2b("exec", *as_root, sandbox, "echo $USER $PWD $WORD; cat; exit 3", input="piped", status=3)
    assert said == "root /tmp cli\npiped"
    assert "31 101" in type_into([*program, "connect", sandbox], by_urls, b"stty size; exit\n")
    assert json.loads(eventually(lambda: e2b("metrics", sandbox, "--format=json").split())[0])["memTotal"] > 0
    assert [json.loads(line)["message"] for line in e2b("logs", sandbox, "--format=json").split("\n") if line]
    e2b("snapshot", "create", sandbox, "--name=from-cli")
    (snapshot,) = json.loads(e2b("snapshot", "list", sandbox, "--format=json"))
    assert "deleted" in e2b("snapshot", "delete", snapshot["snapshotId"])
    e2b("pause", sandbox)
    assert sandbox in listed("--state=paused")
    e2b("resume", sandbox)
    assert sandbox in e2b("list")
    e2b("kill", sandbox)
    assert sandbox not in listed("--state=running,paused")
