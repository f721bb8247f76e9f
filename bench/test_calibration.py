"""bench/calibration.py at a tiny size. Its figures come from running it as a script."""

import pytest

from bench import calibration


@pytest.mark.parametrize("planted", [False, True])
def test_the_calibration_sees_what_a_user_would(planted):
    study = calibration.make_study(0, planted, "nonlinear")
    found = calibration.reports(study, list(calibration.MODES))
    for mode, (protocol, seeds) in calibration.MODES.items():
        result = study.run(engine="native", out=None, protocol=protocol, seeds=seeds, quiet=True)
        outcome = calibration.Outcome.of(found[mode].to_dict())
        assert outcome == calibration.Outcome.of(result.report) and outcome.change != 0


def test_the_calibration_prints_a_row_for_each_mode(capsys):
    calibration.main(["--null", "1", "--planted", "1"])
    out = capsys.readouterr().out
    assert all(out.count(f", {mode} |") >= 6 for mode in calibration.MODES)
    assert out.count("| the suite, strict |") == 2
