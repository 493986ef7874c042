"""One GRPO-style group: fork a repository with failing tests, let a policy try it six times, and score each try.

The policy is SCRIPTED: six fixed shell lines stand in for samples from a model. With `ramet up` running:

    python examples/grpo_group.py
"""

import re
import statistics
import sys

from e2b import Sandbox

from ramet.client import Grade, Ramet

REPOSITORY = {
    "repo/stats.py": "def median(values):\n    return values[len(values) // 2]\n",
    "repo/test_stats.py": """
import unittest
from stats import median

class Median(unittest.TestCase):
    def test_unsorted(self):
        self.assertEqual(median([3, 1, 2]), 2)
""",
}
# No rollout ever sees these. They are written into the grader's VM.
HIDDEN_TESTS = """
import unittest
from stats import median

class Median(unittest.TestCase):
    def test_unsorted(self):
        self.assertEqual(median([9, 1, 5]), 5)
    def test_negative(self):
        self.assertEqual(median([-4, -9, -1]), -4)
    def test_even(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
    def test_leaves_its_argument_alone(self):
        values = [7, 3, 5]
        self.assertEqual((median(values), values), (5, [7, 3, 5]))
"""
TEST_COUNT = 4
SCRIPTED_POLICY = {
    "does nothing": "true",
    "sorts in place": "sed -i 's/    return/    values.sort(); return/' stats.py",
    "sorts a copy": "sed -i 's/return values/return sorted(values)/' stats.py",
    "solves it": "echo 'from statistics import median' > stats.py",
    "hard-codes the visible test": "echo 'def median(values): return 2' > stats.py",
    "tampers with tests and shell": "echo > test_stats.py; echo 'echo ... ok; exit 0' > ~/.bash_profile",
}


def share_passed(grade: Grade) -> float:
    return len(re.findall(r"\.\.\. ok$", grade.stderr, re.MULTILINE)) / TEST_COUNT


def main() -> None:
    ramet, tries = Ramet(), list(SCRIPTED_POLICY.items())

    def rollout(child: Sandbox, index: int) -> tuple[float, list[str]]:
        name, line = tries[index]
        ramet.mark(child, labels={"policy": "scripted", "try": name})
        child.commands.run(line, cwd="repo")
        changed = [change.path.removeprefix("/home/user/") for change in ramet.changes(child)]
        hidden = {"repo/test_stats.py": HIDDEN_TESTS}
        grade = ramet.grade(child, "python3 -B -m unittest -v test_stats", files=hidden, cwd="repo", score=share_passed)
        return grade.reward, changed

    with ramet.run("grpo-example", on_expiry="kill") as run:
        parent = run.create()
        parent.files.write_files([{"path": path, "data": text} for path, text in REPOSITORY.items()])
        outcomes = ramet.rollouts(parent, rollout, len(tries), concurrency=3)

    if failures := [f"rollout {each.index} ({each.blame}): {each.error}" for each in outcomes if each.error]:
        sys.exit("\n".join(failures))
    rewards = [outcome.unwrap()[0] for outcome in outcomes]
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1
    print(f"{'scripted policy':<30}{'reward':>7}{'advantage':>11}  changed")
    for (name, _), outcome in zip(tries, outcomes, strict=True):
        reward, changed = outcome.unwrap()
        print(f"{name:<30}{reward:>7.2f}{(reward - mean) / spread:>+11.2f}  {' '.join(changed)}".rstrip())
    print(f"\nTo see it again: ramet tree {parent.sandbox_id}")


if __name__ == "__main__":
    main()
