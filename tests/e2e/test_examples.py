"""The examples and the README's own lines, as a newcomer would run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.helpers import listed

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(ramet, tmp_path):
    """Each must leave no sandbox behind."""

    def run(*command, status=0):
        variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert (done.returncode, listed()) == (status, []), done.stderr
        return done.stdout

    return run


def test_a_group_is_scored_by_tests_that_its_rollouts_never_saw(run):
    rows = run(sys.executable, ROOT / "examples/grpo_group.py").splitlines()[1:7]
    assert [float(row[30:37]) for row in rows] == [0, 0.5, 0.75, 1, 0, 0]
    assert [row[50:] for row in rows[::5]] == ["", ".bash_profile repo/test_stats.py"]


def test_a_search_backtracks_by_snapshot(run):
    printed = run(sys.executable, ROOT / "examples/tree_search.py")
    assert (printed.count("after a rollback"), printed.splitlines()[-1]) == (2, "The code is bab.")


def test_a_ci_job_passes_an_agent_that_does_the_task_and_fails_one_that_does_not(run, tmp_path):
    assert run(ROOT / "examples/check_agent.sh").endswith("The agent passed.\n")
    (lazy := tmp_path / "lazy").write_text("#!/bin/sh\ncp words.txt answer.txt")
    lazy.chmod(0o755)
    run(ROOT / "examples/check_agent.sh", lazy, status=1)
    trail = [json.loads(line) for line in (tmp_path / "agent-audit.jsonl").read_text().splitlines()]
    assert [each["detail"]["reward"] for each in trail if each["kind"] == "marked"] == [0]


def test_the_readmes_lines_give_a_scored_group(run):
    [program] = re.findall(r"(?s)\npython - <<'END'\n(.*?)\nEND\n", (ROOT / "README.md").read_text())
    assert run(sys.executable, "-c", program) == "[0.0, 0.0, 1.0, 0.0]\n"
