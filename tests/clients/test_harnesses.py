"""Harbor and Inspect, unmodified, each on a task of its own. Their agents are scripted: no model is called."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from ramet.client import Ramet
from tests import oci
from tests.registry import Registry
from tests.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def scripted():
    async def solve(state, generate):
        await sandbox().write_file("sum.sh", "echo $(( $(cat left) + $1 ))")
        await sandbox().exec(["sh", "-c", f"sh sum.sh {state.input_text} > result"])
        state.output.completion = await sandbox().read_file("result")
        return state
    return solve

@task
def add():
    samples = [Sample(input=right, target="42", files={"left": "40"}) for right in ("2", "3")]
    return Task(dataset=samples, solver=scripted(), scorer=includes(), sandbox=("e2b", "compose.yaml"))
"""


@pytest.fixture(scope="module")
def service(base_image, tmp_path_factory):
    """A Ramet, and the name of an image that it may pull."""
    directory = tmp_path_factory.mktemp("harnesses")
    with Registry(directory / "registry") as registry:
        server = Server(directory, uplink="none", warm_pool=0, **registry.settings)
        try:
            yield (
                server.start(),
                registry.push("tasks/shell:1", oci.debian().adding(oci.gnu("install", "tar", "timeout"))),
            )
        finally:
            server.close()
            shutil.rmtree(directory)


@pytest.fixture
def run(service, harnesses, bare_environment, tmp_path):
    (server, _), (python, packages) = service, harnesses
    variables = bare_environment | server.variables | {"PYTHONPATH": str(packages), "HARBOR_TELEMETRY": "off"}

    def run(files, program, *arguments):
        for name, text in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        command = [python, Path(packages, "bin", program), *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert server.http("GET", "/v2/sandboxes").json() == []
        return done.stdout

    return run


def test_harbor_builds_a_tasks_image_runs_its_solution_and_scores_it(service, run, tmp_path):
    task = {
        "task/task.toml": 'schema_version = "1.4"\n[environment]\ncpus = 1\nmemory_mb = 512\n',
        "task/instruction.md": "Add 2 to the number in left, and write the sum to result.",
        "task/environment/Dockerfile": f"FROM {service[1]}\nWORKDIR /app\nCOPY left .\n",
        "task/environment/left": "40",
        "task/solution/solve.sh": "#!/bin/bash\necho $(( $(cat left) + 2 )) > result\n",
        "task/tests/test.sh": "#!/bin/bash\ngrep -cx 42 /app/result > /logs/verifier/reward.txt\n",
    }
    printed = run(task, "harbor", "run", "--path", "task", "--agent", "oracle", "--env", "e2b")
    [trial] = (json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json"))
    assert (trial["exception_info"], trial["verifier_result"]) == (None, {"rewards": {"reward": 1}}), printed


def test_inspect_scores_a_right_and_a_wrong_sample_in_a_named_run(service, run, tmp_path):
    server, image = service
    compose = f"services:\n  default:\n    image: {image}\nx-e2b:\n  metadata:\n    ramet.run: my-eval\n"
    options = ["--model", "mockllm/model", "--log-format", "json", "--display", "plain"]
    printed = run({"add.py": INSPECT_TASK, "compose.yaml": compose}, "inspect", "eval", "add.py", *options)
    [log] = (json.loads(path.read_text()) for path in tmp_path.glob("logs/*.json"))
    assert log["status"] == "success", printed
    assert [sample["scores"]["includes"]["value"] for sample in log["samples"]] == ["C", "I"]
    trail = Ramet(server.url, server.variables["E2B_API_KEY"]).events(run="my-eval", kinds=["created", "ended"])
    assert sorted(event.kind for event in trail) == ["created"] * 2 + ["ended"] * 2
