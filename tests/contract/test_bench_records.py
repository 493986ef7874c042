"""The benchmark's parts on PostgreSQL, at a size that proves only that they work."""

import pytest

from controlplane.db.opening import open_database
from ramet.cli.bench import placements, records
from ramet.cli.bench.report import Results
from ramet.config import Settings

EVERYTHING = """
    SELECT nspname, relname, pg_relation_size(c.oid) FROM pg_namespace n LEFT JOIN pg_class c ON relnamespace = n.oid
    WHERE nspname NOT LIKE 'pg%' ORDER BY 1, 2
"""


@pytest.mark.slow
async def test_it_measures_beside_a_clusters_tables_and_leaves_them_as_they_were(postgres, monkeypatch):
    monkeypatch.setattr(records, "MANY", (2000, 3000))
    monkeypatch.setattr(records, "WARM_UPS", 0)
    url = postgres.new_database()
    settings, results = Settings(database_url=url, database_timeout_s=120), Results("qemu")
    async with open_database(settings):
        before = postgres.sql(EVERYTHING, url)
    await records.measure(settings, results, rounds=1)
    assert postgres.sql(EVERYTHING, url) == before
    report = results.report().model_dump()
    assert [len(measure["samples"]) for measure in report["measures"].values()] == [records.SAMPLES_PER_ROUND] * 8
    assert len(report["targets"]) == 4


@pytest.mark.slow
async def test_placements_are_booked_and_held_against_their_target(postgres, monkeypatch):
    for name, value in {"HOSTS": 20, "ON_RECORD": 400, "TEMPLATES": 16, "HELD": 2, "PER_ROUND": 20}.items():
        monkeypatch.setattr(placements, name, value)
    results = Results("qemu")
    await placements.measure(Settings(database_url=postgres.new_database(), database_timeout_s=120), results, rounds=1)
    report = results.report().model_dump()
    assert [len(measure["samples"]) for measure in report["measures"].values()] == [1] * 4
    assert [(each["measure"], each["at_least"]) for each in report["targets"]] == [("placements_cpu_per_s", 300)]
