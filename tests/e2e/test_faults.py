"""Each fault gets an error that names it, harms no other sandbox and leaves nothing behind."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from e2b import GuestUnresponsiveException, RateLimitException, Sandbox, SandboxException, TimeoutException

from tests.e2e.helpers import count, fork, listed, out, start_counter
from tests.server import eventually, eventually_none


def test_nothing_is_left_of_sandboxes_that_were_killed_or_never_started(own_ramet):
    ramet = own_ramet(uplink="none")
    server = psutil.Process(ramet.process.pid)

    def descriptors():
        return server.num_fds() - len(server.net_connections("tcp"))

    files, open_at_first = ramet.at_rest(), descriptors()
    parent = Sandbox.create()
    parent.commands.run("yes", background=True)
    snapshot = parent.create_snapshot()
    paused, expiring, running = fork(parent, 3)
    paused.pause()
    expiring.set_timeout(0)
    with suppress(httpx.TimeoutException):  # The client gives up, and the sandbox lives out its timeout.
        httpx.post(
            f"{ramet.url}/v2/sandboxes",
            json={"timeout": 1},
            headers={"X-API-KEY": os.environ["E2B_API_KEY"]},
            timeout=0.02,
        )
    with ThreadPoolExecutor(1) as pool:
        pausing = pool.submit(running.pause)
        running.kill()
        assert isinstance(pausing.exception(), SandboxException | None)

    (state,) = (path for path in ramet.files("state-*") & files if "host" in path.parts)
    intact = state.read_bytes()
    state.write_bytes(intact[:500])
    with pytest.raises(SandboxException, match="failed to start: QEMU exited"):
        Sandbox.create()
    state.write_bytes(intact)

    parent.kill()
    paused.kill()
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    eventually_none(lambda: [*listed(), *ramet.vms(), *ramet.files() ^ files])
    eventually(lambda: descriptors() <= open_at_first, "descriptors to be closed")


def test_a_dead_vm_is_named_and_takes_no_other_with_it(own_ramet):
    ramet = own_ramet(warm_pool=1)
    (pooled,) = ramet.vms()
    pooled.kill()
    crashing = Sandbox.create()
    (bystander,) = fork(crashing)
    others = set(ramet.vms())
    (shot,) = fork(bystander)
    waiting = shot.commands.run("sleep 1000", background=True)
    for vm in set(ramet.vms()) - others:
        vm.kill()
    with pytest.raises(TimeoutException, match="killed by signal 9"):
        waiting.wait()
    with pytest.raises(TimeoutException, match="Kernel panic"):
        out(crashing, "echo c > /proc/sysrq-trigger", user="root")
    eventually(lambda: listed() == [bystander.sandbox_id])
    assert "signal 9" in ramet.http("GET", f"/sandboxes/{shot.sandbox_id}").json()["message"]
    assert (shot.is_running(), out(bystander, "echo fine")) == (False, "fine")


def test_a_guest_that_runs_out_of_memory_loses_only_the_command(sandbox):
    with pytest.raises(SandboxException, match="exited with code"):
        out(sandbox, "tail /dev/zero")
    assert out(sandbox, "echo fine") == "fine"


@pytest.mark.slow
def test_a_guest_that_does_not_answer_can_still_be_captured(sandbox):
    start_counter(sandbox)
    # A real-time loop on the only CPU starves guestd until the loop ends.
    hog = """echo -1 > /proc/sys/kernel/sched_rt_runtime_us; echo; sleep 0.2
    chrt -f 99 bash -c 'while ((SECONDS < {})); do :; done'"""

    def starve(seconds):
        process = sandbox.commands.run(hog.format(seconds), background=True, user="root", timeout=0)
        next(iter(process))
        with pytest.raises(TimeoutException):
            eventually(lambda: not sandbox.files.exists("/", request_timeout=1))
        return process

    process = starve(14)
    (child,) = fork(sandbox)
    process.wait()
    assert (count(child), count(sandbox)) == (1, 1)
    process = starve(30)
    with pytest.raises(GuestUnresponsiveException):
        sandbox.pause(strict=True)
    process.wait()
    assert count(sandbox) == 2


@pytest.mark.parametrize(
    ("setting", "cause"),
    [({"memory_overcommit": 0.00001}, "RAMET_MEMORY_OVERCOMMIT"), ({"memory_reserve_mb": 10**9}, "MiB are available")],
)
def test_no_memory_left(own_ramet, setting, cause):
    ramet = own_ramet(**setting)
    with pytest.raises(RateLimitException, match=f"no memory left.*{cause}"):
        Sandbox.create()
    assert (listed(), ramet.vms()) == ([], [])


def test_a_corrupt_blob_is_reported_and_never_served(own_ramet):
    ramet = own_ramet()
    before = ramet.at_rest()
    sandbox = Sandbox.create()
    sandbox.files.write("work", "kept")
    sandbox.pause()
    added = ramet.at_rest() - before
    ramet.stop()
    # The memory file is built in the background, perhaps only after the upload.
    for cached in {path for path in added if "host" in path.parts} | set(ramet.home.glob("host/memory/*/*")):
        cached.unlink(missing_ok=True)
    (blob,) = (path for path in added if "blobs" in path.parts and path.name.startswith("memory-"))
    intact = blob.read_bytes()
    blob.write_bytes(intact[:2000] + bytes(8) + intact[2008:])
    ramet.start()
    with pytest.raises(SandboxException, match=f"{blob.name} is corrupt"):
        sandbox.connect()
    blob.write_bytes(intact)
    assert sandbox.connect().files.read("work") == "kept"


@pytest.fixture
def small_disk(tmp_path):
    """A filesystem that only Ramet sees, mounted on its home. Yields how to run Ramet there, and how we reach it."""
    home = tmp_path / "home"
    home.mkdir()
    # Memory files stay on the real disk. Unlike a disk, a full tmpfs fails even the reading of a hole.
    script = """mount -t tmpfs -o size=1500m tmpfs "$0" && mkdir -p "$0/host/memory" "$0-memory" &&
    mount --bind "$0-memory" "$0/host/memory" && echo mounted && read line"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["unshare", "-Urm", "sh", "-c", script, home], text=True, **pipes) as holder:
        if (said := holder.stdout.readline()) != "mounted\n":
            pytest.skip(f"cannot mount a small filesystem in a user namespace: {said}")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield [*enter, sys.executable, "-m", "ramet"], Path(f"/proc/{holder.pid}/root{home}")


@pytest.mark.slow
def test_a_full_host_disk_loses_nothing(small_disk, own_ramet):
    program, home = small_disk
    ramet = own_ramet(program=program, uplink="none", disk_reserve_mb=12)

    def fill(leave_mb):
        with (home / "filler").open("ab") as filler:
            while (excess := psutil.disk_usage(str(home)).free - (leave_mb << 20)) > 0:
                try:
                    os.posix_fallocate(filler.fileno(), filler.tell(), excess)
                    break
                except OSError as error:
                    if error.errno != errno.ENOSPC:  # Ramet may have taken some of the room meanwhile.
                        raise

    writer, bystander, doomed = Sandbox.create(), Sandbox.create(), Sandbox.create()
    start_counter(bystander)
    out(bystander, "head -c 20M /dev/urandom > /dev/shm/dirty")
    eventually(lambda: not list(home.glob("host/snapshots/*")), "uploads to finish")

    fill(leave_mb=16)  # Enough to begin a capture, and not to finish it.
    for capture in (bystander.pause, bystander.fork, bystander.create_snapshot):
        with pytest.raises(SandboxException, match=r"507: .*disk is full"):
            capture()
    assert count(bystander) == 1
    with pytest.raises(SandboxException, match="disk is full"):
        out(writer, "yes | head -c 60M > big; sync")
    fill(leave_mb=0)
    with pytest.raises(SandboxException, match=r"507: .*disk is full"):
        Sandbox.create()
    assert (doomed.kill(), count(bystander)) == (True, 2)

    (home / "filler").unlink()

    def written():
        with suppress(SandboxException):
            return writer.commands.list() == []

    eventually(written, "the stalled VM to go on")
    assert out(writer, "echo 3 > /proc/sys/vm/drop_caches; yes | head -c 60M | cmp - ~user/big", user="root") == ""
    writer.kill()

    fill(leave_mb=0)
    ramet.process.send_signal(signal.SIGTERM)
    eventually(lambda: "could not be paused, so Ramet goes on" in ramet.output())
    assert count(bystander) == 3
    (home / "filler").unlink()
    assert ramet.stop(signal.SIGTERM) == 0
    ramet.start()
    assert count(bystander.connect()) == 4
