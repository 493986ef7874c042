"""Memory and disk through every kind of capture, by checksum, with the official SDK."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from tests.e2e.helpers import count, start_counter
from tests.host.helpers import LIFETIME, PATIENT, checksums, record_of, scribble, sh
from tests.installed import ON_HOST
from tests.server import eventually


def fork(parent, number):
    children = parent.fork(count=number, **LIFETIME)
    assert [type(child) for child in children] == [Sandbox] * number, children
    return children


@pytest.mark.timeout(3600)
def test_pause_resume_a_fork_of_16_and_a_fork_of_a_fork_keep_every_byte(agent):
    parent = Sandbox.create(**LIFETIME)
    upload = os.urandom(1 << 20)
    parent.files.write("/var/tmp/upload", upload, **PATIENT)
    scribble(parent, "first")
    start_counter(parent)
    first = checksums(parent)
    assert first["/var/tmp/upload"] == hashlib.sha256(upload).hexdigest()
    assert (len(set(first.values())), count(parent)) == (3, 1)

    parent.pause(**PATIENT)
    parent.connect(**LIFETIME)
    assert (checksums(parent), count(parent)) == (first, 2)
    assert parent.files.read("/var/tmp/upload", format="bytes", **PATIENT) == upload

    scribble(parent, "second")
    sh(parent, "sync")
    at_fork = checksums(parent)
    children = fork(parent, 16)
    scribble(parent, "first")  # Which no child may see.
    for child in children:
        assert (checksums(child), count(child), sh(child, "hostname")) == (at_fork, 3, child.sandbox_id)
    print(f"16 children have their parent's {len(at_fork)} checksums: {at_fork}")

    middle, sibling = children[:2]
    for child in children[2:]:
        child.kill(**PATIENT)
    scribble(middle, "second")
    scribble(middle, "third")
    grandchildren = fork(middle, 2)  # With the disk's new files still only in the guest's page cache.
    at_second_fork = checksums(middle)
    assert len(set(at_second_fork.items()) - set(at_fork.items())) == 4
    assert checksums(sibling) == at_fork
    for ancestor in (parent, middle, sibling):
        ancestor.kill(**PATIENT)
    for grandchild in grandchildren:
        assert (checksums(grandchild), count(grandchild)) == (at_second_fork, 4)
    print(f"2 grandchildren have their parent's {len(at_second_fork)} checksums: {at_second_fork}")


@pytest.mark.timeout(3600)
def test_a_sandbox_that_is_forked_again_and_again_stays_on_a_short_chain(agent):
    depth = agent.configured.max_chain_depth if ON_HOST else agent.settings["max_chain_depth"]
    sandbox = Sandbox.create(**LIFETIME)
    echo = sandbox.commands.run("cat", background=True, stdin=True, timeout=0, **PATIENT)
    rounds, depths = depth + 4, []
    for number in range(rounds):
        echo.send_stdin(f"{number}\n")
        sh(sandbox, f"echo {number} >> /var/tmp/all; sync")
        Sandbox.delete_snapshot(sandbox.create_snapshot(**PATIENT).snapshot_id, **PATIENT)
        depths.append(len(record_of(agent, sandbox)["disk_layers"]))
    echo.close_stdin()
    numbers = "".join(f"{number}\n" for number in range(rounds))
    assert (echo.wait().stdout, depths != sorted(depths)) == (numbers, True), depths
    (child,) = fork(sandbox, 1)
    for each in (sandbox, child):
        assert sh(each, "echo 1 > /proc/sys/vm/drop_caches; cat /var/tmp/all", user="root") == numbers.strip()


def test_a_pause_of_files_keeps_what_is_written_up_to_its_last_moment(agent):
    sandbox, told = Sandbox.create(**LIFETIME), []
    writing = sandbox.commands.run("while :; do echo $((++n)) >>log; echo $n; done", background=True, timeout=0)
    with ThreadPoolExecutor() as threads:
        listening = threads.submit(writing.wait, on_stdout=told.append)
        eventually(lambda: told)
        sandbox.pause(mode="filesystem", **PATIENT)
        assert "paused" in str(listening.exception())
    last_told = int("".join(told).split("\n")[-2])
    assert int(sh(sandbox.connect(**LIFETIME), "tail -n 1 log")) >= last_told
