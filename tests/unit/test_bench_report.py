"""The benchmark's verdicts, its page, and the files that it is given to compare with."""

import pytest

from ramet.cli.bench import page, report
from ramet.cli.bench.report import Results
from ramet.cli.bench.run import Output
from ramet.cli.bench.targets import targets_for
from ramet.cli.bench.titles import TITLES, unit_of
from ramet.errors import SetupError


def results_of(**samples):
    results = Results("qemu")
    for name, values in samples.items():
        for value in values:
            results.add(name, value)
    return results


def test_every_target_is_of_measures_with_one_unit():
    for target in targets_for("qemu"):
        assert {target.measure, target.over} - {None} <= set(TITLES)
        assert unit_of(target.measure) == unit_of(target.over or target.measure)


def test_one_slow_start_misses_at_p99_alone_and_a_rates_p99_is_its_lowest():
    made = results_of(resume_ms=[1, 1.1, 4], bare_resume_ms=[1, 1, 2], upload_mib_per_s=[5, 3, 9]).report()
    assert [(each.at, round(each.value, 2), each.met) for each in made.targets] == [
        ("p50", 1.1, True),
        ("p99", 2, False),
    ]
    assert made.measures["upload_mib_per_s"].p99 == 3


def test_runs_share_a_scale_and_what_a_service_said_stays_text():
    ours, theirs = results_of(create_ms=[0.1]), results_of(create_ms=[0.4])
    theirs.unmeasured["fork"] = "<script>alert(1)</script>"
    html = page.render({"ours": ours.report(), "<b>theirs": theirs.report()})
    assert 'width="25.00%"' in html and 'width="100.00%"' in html
    assert "<script" not in html and "<b>" not in html and "&lt;script&gt;" in html


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_are_read_however_a_shell_saved_them(tmp_path, encoding):
    made = results_of(create_ms=[0.1]).report()
    (path := tmp_path / "saved.json").write_text(made.model_dump_json(indent=2), encoding=encoding, newline="\r\n")
    assert report.load(path) == made


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "not JSON"), (b"\x89PNG", "not JSON"), (b'{"ramet_bench": 2}', "ramet_bench")]
)
def test_any_other_file_is_refused_by_name(tmp_path, content, cause):
    (path := tmp_path / "other.json").write_bytes(content)
    with pytest.raises(SetupError, match=f"other.json.*{cause}"):
        report.load(path)


def test_earlier_results_are_never_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("{}")
    with pytest.raises(SetupError, match="holds the results of a run"):
        Output(False, tmp_path, ()).prepare()
