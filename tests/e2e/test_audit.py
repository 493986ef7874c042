"""The audit trail of real sandboxes."""

import json
import signal
import threading

import duckdb
import pytest
from e2b import CommandExitException, Sandbox

from ramet.client import Ramet
from tests.e2e.helpers import fork, out
from tests.server import eventually


def in_order(client, sandbox, *kinds):
    return sorted(client.events(sandbox=sandbox, kinds=kinds), key=lambda event: event.at)


def test_a_whole_life_is_on_record_after_its_end_with_team_key_and_lineage(ramet, client):
    parent = Sandbox.create(metadata={"ramet.run": "audited"})
    second_key = json.loads(ramet.cli("keys", "create", "--json").stdout)
    (child,) = fork(parent)
    child.files.write("in.txt", "12345")
    with pytest.raises(CommandExitException):
        child.commands.run("cat in.txt >/dev/null; echo out; echo err >&2; exit 3", user="root", cwd="/home/user")
    child.files.read("in.txt")
    child.files.remove("in.txt")
    child.set_timeout(500)
    child.update_network({"deny_out": ["192.0.2.1"]})
    snapshot = child.create_snapshot().snapshot_id
    client.rollback(child, snapshot)
    child.pause()
    child.connect(timeout=60)
    Sandbox.kill(child.sandbox_id, api_key=second_key["key"])

    events = [each for each in in_order(client, child) if each.kind != "command_running"]
    kinds = "forked upload command download remove timeout_set network_set snapshot_taken rolled_back resumed"
    assert [each.kind for each in events] == [*kinds.split(), "paused", "resumed", "ended"]
    about = {(each.team_id, each.run, each.parent_id, each.root_id) for each in events}
    assert about == {("default", "audited", parent.sandbox_id, parent.sandbox_id)}
    [first_key] = {each.key_id for each in events[:-1]}
    assert (first_key[:5], events[-1].key_id, events[-1].detail["code"]) == (
        "file-",
        second_key["id"],
        "sandbox_killed",
    )
    forked, upload, command, download = events[:4]
    assert upload.detail == download.detail == {"user": "user", "path": "/home/user/in.txt", "bytes": 5}
    wanted = {"user": "root", "cwd": "/home/user", "exit_code": 3, "stdout": "out\n", "stderr": "err\n"}
    assert command.detail.items() >= wanted.items()
    assert command.detail["argv"][-1].endswith("exit 3")
    assert min(forked.duration_ms, command.duration_ms) > 0


def test_commands_that_fail_flood_hang_or_are_left_alone_are_all_recorded(client, sandbox):
    out(sandbox, "echo first; head -c 3000000 /dev/zero; echo last")
    with pytest.raises(Exception, match="nowhere"):
        out(sandbox, "true", cwd="/nowhere")
    with pytest.raises(Exception, match=r"timeout|timed out"):
        out(sandbox, "sleep 60", timeout=2)
    eventually(lambda: len(in_order(client, sandbox, "command")) == 3, "the timeout")
    left = sandbox.commands.run("mkfifo go; echo begun; read <go; exit 7", background=True)
    next(iter(left))
    left.disconnect()
    eventually(
        lambda: [each for each in in_order(client, sandbox, "command_running") if each.detail["pid"] == left.pid]
    )
    (child,) = fork(sandbox)
    for each in (sandbox, child):
        out(each, "echo >go")

    def ended(which, kind):
        return eventually(lambda: [e.detail for e in in_order(client, which, kind) if e.detail.get("pid") == left.pid])

    assert [(each["exit_code"], each["stdout"]) for each in ended(sandbox, "command")] == [(7, "begun\n")]
    assert ended(child, "command_ended") == [{"pid": left.pid, "exit_code": 7}]
    flood, unstarted, slow = (each.detail for each in in_order(client, sandbox, "command")[:3])
    assert (flood["stdout"][:6], flood["stdout"][-5:], flood["stdout_bytes"]) == ("first\n", "last\n", 3000011)
    assert len(flood["stdout"]) < 4200
    assert ("nowhere" in unstarted["error"], slow["timed_out"]) == (True, True)
    assert in_order(client, sandbox, "command_ended") == []


def test_no_secret_reaches_the_trail_or_the_files_behind_it(ramet, client):
    secrets = [f"hush{number}hush" for number in range(6)]
    sandbox = Sandbox.create(envs={"OF_SANDBOX": secrets[0]}, metadata={"note": secrets[5]})
    out(sandbox, f"env; echo $OF_COMMAND >kept; echo {secrets[0]}", envs={"OF_COMMAND": secrets[1]})
    out(sandbox, f"cat kept; INLINE='{secrets[2]}' printenv INLINE; : --password {secrets[3]}")
    reader = sandbox.commands.run("read line", background=True, stdin=True)
    sandbox.commands.send_stdin(reader.pid, f"{secrets[4]}\n")
    reader.wait()
    sandbox.files.write(secrets[0], secrets[4])
    trail = ramet.http("GET", "/ramet/v1/events/export", params={"sandbox": sandbox.sandbox_id}).text
    assert ("hush" not in trail, "${OF_SANDBOX}" in trail, "${OF_COMMAND}\\n${INLINE}" in trail) == (True,) * 3
    if journals := list(ramet.home.glob("journal/*")):
        assert not any(b"hush" in path.read_bytes() for path in journals if path.exists())


def test_exports_load_in_duckdb_and_hold_no_formula(ramet, client, sandbox, tmp_path):
    hostile = '=HYPERLINK("x"),\n\x1b[2J<b>é'
    sandbox.files.write("hostile", hostile)
    out(sandbox, "cat hostile; printf ' @cmd\\0' >&2")
    client.mark(sandbox, reward=-1.5)
    for kind in ("csv", "jsonl"):
        answer = ramet.http("GET", "/ramet/v1/events/export", params={"sandbox": sandbox.sandbox_id, "format": kind})
        assert b"\x1b" not in answer.content
        (tmp_path / f"events.{kind}").write_bytes(answer.content)
    database = duckdb.connect(config={"autoinstall_known_extensions": False})

    def rows(query, kind):
        return database.execute(query.replace("FILE", f"'{tmp_path}/events.{kind}'")).fetchall()

    guarded = ('\'=HYPERLINK("x"),\\n\\x1b[2J<b>é', "' @cmd\\x00", 0)
    assert rows("SELECT stdout, stderr, exit_code FROM FILE WHERE kind = 'command'", "csv") == [guarded]
    assert rows('SELECT min(reward), min(year("at")) > 2000, sum(bytes) FROM FILE', "csv") == [(-1.5, True, 26)]
    assert rows("SELECT detail.stdout FROM FILE WHERE kind = 'command'", "jsonl") == [(hostile,)]


def test_a_follower_gets_what_happens_later_and_pages_go_both_ways(ramet, client, sandbox):
    heard = []

    def follow():
        for event in client.events(sandbox=sandbox, kinds=["marked"], follow=True):
            heard.append(event.detail["reward"])
            if len(heard) == 5:
                return

    (follower := threading.Thread(target=follow, daemon=True)).start()
    for reward in range(5):
        client.mark(sandbox, reward=reward)
    follower.join(60)
    assert heard == [0, 1, 2, 3, 4]
    for order, wanted in (("asc", heard), ("desc", heard[::-1])):
        query, found = {"sandbox": sandbox.sandbox_id, "kind": "marked", "order": order, "limit": 2}, []
        for has_more in (True, True, False):
            page = ramet.http("GET", "/ramet/v1/events", params=query).json()
            found, query["cursor"] = found + [each["detail"]["reward"] for each in page["events"]], page["cursor"]
            assert page["has_more"] == has_more
        assert found == wanted


def test_the_trail_survives_a_kill_9_once_each_and_ends_with_its_retention(own_ramet):
    ramet = own_ramet(uplink="none")
    client, sandbox = Ramet(), Sandbox.create(metadata={"ramet.run": "old"})
    for number in range(6):
        out(sandbox, f"echo {number}")
        if number == 2:
            in_order(client, sandbox)
    client.mark(sandbox, reward=1)
    ramet.stop(signal.SIGKILL)
    ramet.start()
    assert [each.detail["stdout"] for each in in_order(client, sandbox, "command")] == [f"{n}\n" for n in range(6)]
    assert in_order(client, sandbox, "ended")[0].detail["blame"] == "platform"
    usage = ramet.http("GET", "/ramet/v1/runs/old").json()["usage"]

    ramet.stop()
    ramet.start(audit_retention_days=1 / 86400)
    eventually(lambda: ramet.http("GET", "/ramet/v1/sandboxes").json() == [], "the lineage to be forgotten")
    assert (list(client.events()), ramet.http("GET", "/ramet/v1/runs/old").json()["usage"]) == ([], usage)
