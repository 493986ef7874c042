"""`ramet bench`, at a size that proves only that it works."""

import json

import pytest
from e2b import Sandbox

from ramet.cli.bench.titles import MEASURES
from tests.e2e.helpers import listed
from tests.server import Server

SMALL = ("--json", "--rounds", "1", "--crowd", "2")


def elsewhere(ramet, directory, *arguments, key=None):
    """The environment's addresses are those at which nothing listens."""
    client = Server(directory)
    client.variables_for_process = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL"), "http://127.0.0.1:9")
    client.variables_for_process["E2B_API_KEY"] = ramet.variables["E2B_API_KEY"] if key is None else key
    return client.cli("bench", *SMALL, "--url", ramet.url, *arguments)


def test_another_service_is_measured_by_its_url_and_plotted(ramet, tmp_path):
    done = elsewhere(ramet, tmp_path, "--only", "create", "--only", "command", "--output", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (set(report["measures"]), report["machine"]["service"]) == ({"create_ms", "command_ms"}, ramet.url)
    assert json.loads((tmp_path / "out/results.json").read_text()) == report
    assert (tmp_path / "out/report.html").read_text().count("<circle") == 1 + 10
    assert listed() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "key", "cause"),
    [
        ((), "", "Set E2B_API_KEY"),
        ((), "e2b_" + "0" * 40, "refuses the key"),
        (("--url", "http://127.0.0.1:9"), None, "Cannot list the sandboxes at http://127.0.0.1:9"),
        (("--url", "localhost:9"), None, "--url must be a URL"),
        (("--template", "absent"), None, "Cannot run a command in a sandbox of absent"),
        (("--only", "memory"), None, "memory needs more than the SDK can see"),
    ],
)
def test_what_cannot_be_measured_is_refused_by_its_cause(ramet, tmp_path, arguments, key, cause):
    done = elsewhere(ramet, tmp_path, *arguments, key=key)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in " ".join(done.stderr.split()) and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_part_that_a_service_refuses_costs_no_other_and_nothing_is_left(own_ramet, tmp_path):
    ramet = own_ramet(max_fork_count=8)
    done = elsewhere(ramet, tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert list(report["unmeasured"]) == ["fork"] and "RAMET_MAX_FORK_COUNT" in report["unmeasured"]["fork"]
    assert {"resume_ms", "stop_writing_ms", "read_deep_ms", "files_10x_ms", "rollouts_per_h"} < set(report["measures"])
    assert (listed(), Sandbox.list_snapshots().next_items()) == ([], [])
    assert not [each for each in ramet.http("GET", "/templates").json() if "ramet-bench" in str(each)]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_bench_reports_every_measure(base_image, tmp_path):
    done = Server(tmp_path).cli("bench", *SMALL)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    # QEMU has no process to start ahead and no balloon, and `ramet up` has no agent that runs apart.
    absent = {"bare_load_ms", "returned_percent", *(name for name in MEASURES if "_agent_" in name)}
    assert set(MEASURES) - set(report["measures"]) == absent
    assert list(report["unmeasured"]) == ["balloon"]
    assert all(each["p50"] > 0 for name, each in report["measures"].items() if name.endswith(("_ms", "_per_s")))
    assert {"freeze", "save", "seal"} < set(report["phases"]["Forks"]["hostagent fork"])


@pytest.mark.slow
def test_bench_measures_only_what_is_asked_on_two_services_and_leaves_nothing(base_image, tmp_path):
    server = Server(tmp_path, agent_token_file=tmp_path / "unread", uplink="none", agent_workers=1)
    done = server.cli("bench", *SMALL, "--only", "pause", "--only", "command")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    of_commands = {name for name in MEASURES if "command" in name}
    assert set(report["measures"]) == {"pause_ms", "resume_ms", "bare_resume_ms", *of_commands}
    assert {"controlplane resume", "hostagent resume"} < set(report["phases"]["Pauses and resumes"])
    assert (report["machine"]["processes"], report["machine"]["workers"]) == ("control plane and host agent", 1)
    assert not list(server.home.iterdir())
