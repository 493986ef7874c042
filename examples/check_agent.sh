#!/bin/bash
# A CI job: run an agent on a task in a throwaway sandbox with no network, and fail unless it does the task.
#
#     examples/check_agent.sh [AGENT]
#
# AGENT is a program that takes the task as its argument. The default is SCRIPTED, and stands in for a real one.
# The job needs only the `ramet` command. It leaves what the agent did in agent-audit.jsonl.
set -euo pipefail

agent=${1:-$(dirname "$0")/scripted_agent.sh}
# The timeout ends the sandbox even if this job is killed outright.
sandbox=$(ramet create --no-internet --timeout 15m)
trap 'ramet kill "$sandbox"; ramet audit --sandbox "$sandbox" --json >agent-audit.jsonl' EXIT

printf 'pear\napple\npear\nfig\n' | ramet cp - "$sandbox:words.txt"
ramet cp "$agent" "$sandbox:agent"
ramet exec --no-input --timeout 10m "$sandbox" -- ./agent "Write the distinct lines of words.txt, sorted, to answer.txt."

# The answer is judged here, out of the agent's reach.
if [ "$(ramet cp "$sandbox:answer.txt" -)" != "$(printf 'apple\nfig\npear')" ]; then
    ramet mark "$sandbox" --reward 0
    echo "The agent failed. To see what it did: ramet logs $sandbox" >&2
    exit 1
fi
ramet mark "$sandbox" --reward 1
echo "The agent passed."
