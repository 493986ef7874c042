#!/bin/sh
# A SCRIPTED stand-in for an agent, for check_agent.sh. It knows one task.
echo "Task: $1"
sort -u words.txt >answer.txt
