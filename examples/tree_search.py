"""A depth-first search in one sandbox, which backtracks by rolling back to a snapshot.

The environment is a lock whose state is in a process's memory, and which a wrong key jams for good. So only a rollback
of the whole VM can take a move back. With `ramet up` running:

    python examples/tree_search.py
"""

import sys

from e2b import Sandbox

from ramet.client import Ramet

KEYS = "ab"
LOCK = """
mkfifo press state; rest=bab; echo ready
while read key <press; do
    if [ "$key" != "${rest:0:1}" ]; then rest=jammed; else rest=${rest:1}; fi
    case $rest in "") echo open;; jammed) echo jammed;; *) echo click;; esac >state
done
"""


def search(ramet: Ramet, sandbox: Sandbox, pressed: str = "") -> str | None:
    here = sandbox.create_snapshot().snapshot_id
    try:
        for tried, key in enumerate(KEYS):
            if tried:
                ramet.rollback(sandbox, here)
            state = sandbox.commands.run(f"echo {key} >press; cat state").stdout.strip()
            print(f"{'  ' * len(pressed)}{pressed + key}: {state}{' (after a rollback)' if tried else ''}")
            if state == "open":
                return pressed + key
            if state == "click" and (found := search(ramet, sandbox, pressed + key)):
                return found
        return None
    finally:
        sandbox.delete_snapshot(here, **sandbox.connection_config.get_api_params())


def main() -> None:
    ramet = Ramet()
    with ramet.create() as sandbox:
        lock = sandbox.commands.run(LOCK, background=True, timeout=0)
        next(iter(lock))
        lock.disconnect()
        if (code := search(ramet, sandbox)) is None:
            sys.exit("No keys open the lock.")
        ramet.mark(sandbox, reward=1, labels={"code": code})
        print(f"The code is {code}.")


if __name__ == "__main__":
    main()
