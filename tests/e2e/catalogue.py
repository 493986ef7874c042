"""What the tests of templates and imports share."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

SMALL = {"template_cpu_count": 1, "template_memory_mb": 256, "build_free_disk_mb": 64, "warm_pool": 0}
PATIENT = {"request_timeout": 600}


def everything(pages):
    items = []
    while pages.has_next:
        items += pages.next_items()
    return items


def query(server, statement):
    with closing(sqlite3.connect(f"file:{server.home}/ramet.db?mode=ro", uri=True)) as database:
        return database.execute(statement).fetchall()


def leftovers(server):
    """Snapshots that have no tag, and builds that still hold a job, a source or a login."""
    return query(
        server,
        "SELECT id FROM snapshots WHERE id NOT IN (SELECT snapshot_id FROM template_tags) UNION "
        "SELECT id FROM builds WHERE COALESCE(snapshot_id, from_snapshot_id, login) IS NOT NULL",
    )


def spawn(server, *arguments):
    """`ramet templates`, as on another machine: with the E2B_* variables, and no home."""
    environment = os.environ | server.variables | {"RAMET_HOME": "/nonexistent"}
    command = [sys.executable, "-m", "ramet", "templates", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def outcome(process):
    """Of one that was given --json: its exit status, each image's result, and what else it said."""
    output, said = process.communicate(timeout=400)
    return process.returncode, {each["image"]: each for each in map(json.loads, output.splitlines())}, said
