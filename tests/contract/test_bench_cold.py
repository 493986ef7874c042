"""The benchmark's part on the store, at a size that proves only that it works and that it counts right."""

import os
from unittest.mock import patch

import pytest

from ramet.cli.bench import cold
from ramet.cli.bench.report import Results
from ramet.cli.bench.titles import STORE_MEASURES
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.files import MIB


def test_it_refuses_what_it_cannot_measure(tmp_path):
    with pytest.raises(SetupError, match="RAMET_S3_URL"):
        cold.check(Settings())
    with pytest.raises(SetupError, match="RAMET_DISKS=qcow2"):
        cold.check(Settings(shared_dir=tmp_path, disks="overlaybd"))


@pytest.mark.slow
def test_it_counts_what_the_store_saw_and_leaves_nothing_there(base_image, s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(cold, "IMAGE_MB", 0)
    monkeypatch.setattr(cold, "CREATES", 3)
    seen, traffic = [], cold._traffic
    monkeypatch.setattr(cold, "_traffic", lambda own: seen.append((proxy.requests, proxy.bytes_down)) or traffic(own))
    bucket, results = s3.new_bucket(), Results("qemu")
    with patch.dict(os.environ):  # It points this process's SDK at its own Ramet.
        cold.measure(Settings(home=tmp_path, trace_s=10, **s3.settings(bucket, proxy)), results)

    report = results.report().model_dump()
    figures = {name: measure["p50"] for name, measure in report["measures"].items()}
    assert set(figures) == set(STORE_MEASURES) and len(report["targets"]) == 2
    assert figures["first_cold_start_mib"] == pytest.approx((seen[1][1] - seen[0][1]) / MIB, abs=0.01)
    assert figures["one_cold_start_requests"] == seen[3][0] - seen[2][0] > 0
    assert figures["many_cold_starts_requests"] == seen[5][0] - seen[4][0]
    assert not s3.client.list_objects_v2(Bucket=bucket).get("Contents") and not list(tmp_path.iterdir())
