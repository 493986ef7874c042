"""The host agent's side of builds, through its own API: limits, cancelling, crashes and what is left."""

import itertools
import shutil
import signal

import httpx
import pytest

from hostagent.snapshots.manifest import Manifest
from ramet.blobs.directory import DirectoryStore
from ramet.blobs.format import Blob
from ramet.build_wire import BUILD_PREFIX
from ramet.wire import AGENT_PREFIX, AGENT_TOKEN_HEADER
from tests import oci
from tests.server import Services, eventually

NUMBERS = itertools.count()
KEY = "0123456789abcdef"


def run(line, **more):
    return {"type": "RUN", "args": [line], **more}


class Host:
    def __init__(self, directory, **settings):
        services = Services(directory, **settings)
        self.agent = services.agent.start()
        headers = {AGENT_TOKEN_HEADER: services.token_file.read_text()}
        self.url = f"http://127.0.0.1:{self.agent.port}"
        self.http = httpx.Client(base_url=self.url + BUILD_PREFIX, headers=headers, trust_env=False, timeout=120)
        self.base = self.http.get(f"{self.url}{AGENT_PREFIX}/base-template").json()["snapshot_id"]

    def put(self, name, *steps, **options):
        build = {"team_id": "a", "snapshot_id": name, "from_snapshot": self.base, "cpu_count": 1, "memory_mb": 256}
        return self.http.put(f"/jobs/{name}", json=build | {"steps": steps} | options)

    def submit(self, *steps, **options):
        name = f"built-{next(NUMBERS)}"
        self.put(name, *steps, **options).raise_for_status()
        return name

    def watch(self, name, until=None):
        """The last status, with the whole log as `text`."""
        lines = []
        while True:
            status = self.http.get(f"/jobs/{name}", params={"offset": len(lines), "wait": 30}).raise_for_status().json()
            lines += [entry["message"] for entry in status["logs"]]
            if status["state"] in ("ready", "error") or until in lines:
                return status | {"text": "\n".join(lines)}

    def build(self, *steps, **options):
        return self.watch(self.submit(*steps, **options))

    def state(self, name):
        return self.http.get(f"/jobs/{name}").json()["state"]

    def snapshots(self, prefix):
        self.agent.at_rest()
        return sorted(path.name for path in self.agent.home.glob(f"blobs/manifests/{prefix}*"))


@pytest.fixture
def start_host(base_image, tmp_path):
    hosts = []

    def start(**settings):
        hosts.append(Host(tmp_path, **settings))
        return hosts[-1]

    yield start
    for host in hosts:
        host.http.close()
        host.agent.close()
        shutil.rmtree(host.agent.home)


def failure(status):
    assert status["state"] == "error", status
    return tuple(status["failure"][name] for name in ("step", "error_code", "blame"))


@pytest.mark.slow
def test_builds_take_turns_and_a_cancelled_or_crashed_one_leaves_only_its_good_steps(start_host):
    host = start_host(concurrent_builds=1, max_queued_builds=3)
    steps = (run("echo first"), run("echo second; sleep 600"))
    before = host.agent.at_rest()

    stuck = host.submit(*steps)
    assert host.watch(stuck, until="second")["state"] == "building"
    assert host.http.get(f"{host.url}{AGENT_PREFIX}/report").json()["running"] == {}
    behind, ahead = host.submit(background=True), host.submit(steps[0], run("echo ahead; sleep 600"))
    assert (host.state(behind), host.state(ahead)) == ("waiting", "waiting")
    refusal = host.put("one-too-many")
    assert (refusal.status_code, "RAMET_MAX_QUEUED_BUILDS" in refusal.text) == (429, True)

    assert host.http.delete(f"/jobs/{stuck}").status_code == 204
    assert host.http.get(f"/jobs/{stuck}").status_code == 404
    assert "[1/2] RUN echo first (cached)" in host.watch(ahead, until="ahead")["text"]
    assert host.state(behind) == "waiting"
    assert len(host.agent.vms()) == 1

    host.agent.stop(signal.SIGKILL)
    host.agent.start()
    assert host.agent.vms() == []
    assert host.http.get(f"/jobs/{ahead}").status_code == 404
    assert (len(host.snapshots("step-")), host.snapshots("built-")) == (1, [])

    # It is all in the cache, and in the background nothing is booted.
    status = host.build(steps[0], background=True)
    assert (status["state"], "(cached)" in status["text"], "Booting" in status["text"]) == ("ready", True, False)
    (name,) = host.snapshots("built-")
    host.http.delete(f"{host.url}{AGENT_PREFIX}/snapshots/{name}").raise_for_status()

    host.agent.stop()
    host.agent.start(build_cache_steps=0)
    eventually(lambda: not host.snapshots("step-"), "the cache to be emptied")
    eventually(lambda: host.agent.at_rest() == before, "the step's layer to go")


@pytest.mark.slow
def test_limits_are_named_and_faults_are_blamed_on_whoever_made_them(start_host):
    host = start_host(build_step_timeout_s=6, build_ready_timeout_s=4, build_log_kb=4, build_upload_team_mb=1)

    status = host.build(run("yes flood | head -n 100000; echo last words; sleep 600"))
    assert failure(status) == ("1", "build_step_timed_out", "workload")
    assert "RAMET_BUILD_STEP_TIMEOUT_S" in status["failure"]["message"]
    assert status["failure"]["message"].endswith("flood\nlast words")
    assert "RAMET_BUILD_LOG_KB" in status["text"]
    assert len(status["text"]) < 4096

    name = host.submit(start_command="echo up; sleep 600", ready_command="echo not yet; false")
    status = host.watch(name)
    assert failure(status) == ("finalize", "template_never_ready", "workload")
    assert "RAMET_BUILD_READY_TIMEOUT_S. Its output ended:\nnot yet" in status["failure"]["message"]
    assert host.snapshots(name) == []

    name = host.submit(run("echo running; sleep 600"))
    host.watch(name, until="running")
    (vm,) = host.agent.vms()
    vm.kill()
    assert failure(host.watch(name)) == ("1", "sandbox_vm_lost", "platform")

    assert failure(host.build(run("true"), memory_mb=1 << 30)) == ("1", "no_capacity", "platform")
    assert failure(host.build(from_snapshot="gone")) == ("base", "not_found", "workload")
    assert failure(host.build({"type": "ENV", "args": ["A"]})) == ("1", "build_step_failed", "workload")

    assert "RAMET_BUILD_UPLOAD_TEAM_MB" in host.http.put(f"/uploads/a/{KEY}", content=bytes(2 << 20)).text
    host.http.put(f"/uploads/b/{KEY}", content=oci.tar(oci.file("f"))).raise_for_status()
    assert [host.http.get(f"/uploads/{team}/{KEY}").status_code for team in "ab"] == [404, 204]
    copy = {"type": "COPY", "args": ["f", "/f"], "files_hash": KEY}
    assert failure(host.build(copy)) == ("1", "build_upload_missing", "workload")
    assert host.build(copy, team_id="b", background=True)["state"] == "ready"
    assert host.agent.vms() == []


@pytest.mark.slow
def test_caches_are_per_team_and_processes_that_a_step_leaves_are_there_for_the_next(start_host):
    host = start_host()
    daemon, check = run("sleep 600 & echo $! >pid"), "kill -0 $(cat pid)"
    assert failure(host.build(run("echo quiet"), daemon, run(check), run("false")))[0] == "4"

    text = host.build(run("echo quiet"), daemon, run(check), run(f"{check} && echo alive; false"))["text"]
    assert "Going back to step 2" in text
    assert ("\nalive\n" in text, "\nquiet\n" in text) == (True, False)

    assert "\nquiet\n" in host.build(run("echo quiet"), team_id="b", background=True)["text"]


@pytest.mark.slow
def test_a_long_build_keeps_its_chain_short_and_its_files_whole(start_host):
    host = start_host(max_chain_depth=3)
    steps = [run(f"echo {number} >>numbers") for number in range(10)]
    name = host.submit(*steps, run("echo $(cat numbers)"))
    assert "\n0 1 2 3 4 5 6 7 8 9\n" in host.watch(name)["text"]
    (template, _) = host.snapshots(name)
    stored = Blob(DirectoryStore(host.agent.home / "blobs"), f"manifests/{template}")
    assert len(Manifest.decode(name, b"".join(stored.chunks())).disk.layers) <= 7
