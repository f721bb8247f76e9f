"""bench/calibration.py at a tiny size. Its figures come from running it as a script."""

import pytest

from bench import calibration


@pytest.mark.parametrize("kind", calibration.KINDS)
def test_the_calibration_sees_what_a_user_would(kind):
    study = calibration.make_study(7, False, kind)
    found = calibration.carried_out(study, None)[0].to_dict()["bench_report"]["comparison"]
    report = study.run(engine="native", out=None, quiet=True).report["bench_report"]
    assert found == report["comparison"] and found["delta_mean"] != 0
    assert (found["rows_se"] is None) == (kind == calibration.KINDS[0])


def test_the_calibration_prints_a_row_for_each_kind(capsys):
    calibration.main(["--null", "1", "--planted", "1"])
    out = capsys.readouterr().out
    assert all(out.count(f"| {row} |") == 2 for row in (*calibration.KINDS, "a suite of the three"))
