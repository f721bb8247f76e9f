"""What a program or a log sees of `stagebench run`."""

import io
import json
import re
import sys

import pytest

from stagebench.run import main
from tests.runner.tiny import read_report, write_study

NOISY = "import os\nprint('from Python')\nos.write(1, b'from C')"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_json_is_all_of_stdout_and_the_log_has_each_run(tmp_path, capfd):
    assert main([write_study(tmp_path / "idea.py", extra=NOISY), "--seeds", "2", "--json"]) == 0
    out, err = capfd.readouterr()
    report = read_report(tmp_path / "results")
    verdict = report["practical_verdict"]
    study = {"name": "tiny", "verdict": verdict, "folder": "results/tiny", "report": report}
    assert json.loads(out) == {"error": None, "verdict": verdict, "studies": [study]}
    assert "from Python" in err and "from C" in err
    lines = re.findall(r"tiny: (\d)/8 runs, 0:00:\d\d left: seed \d of arm '\w+' at lr=\S+: (\S+)", err)
    assert [done for done, _ in lines] == list("12345678")
    assert f"{report['bench_report']['idea']['per_seed'][0]:.4g}" in dict(lines).values()


@pytest.mark.parametrize(
    ("words", "extra", "cause"),
    [
        (["--seeds", "many"], "", "seeds takes"),
        (["--no-such-flag"], "", "unrecognized"),
        (["--dry-run"], "", "dry run"),
        ([], "1 / 0", "ZeroDivisionError"),
        ([], "def mse(model, x, y): raise OSError('in training')", "in training"),
    ],
)
def test_json_holds_the_error(tmp_path, capfd, words, extra, cause):
    assert main([write_study(tmp_path / "idea.py", extra=extra), "--json", *words]) == 2
    assert cause in json.loads(capfd.readouterr().out)["error"]


def test_a_name_that_the_locale_lacks_is_spelled_out(tmp_path, monkeypatch):
    from stagebench.compare.cli import main as compare

    table = tmp_path / "runs.csv"
    rows = [f"{arm},{seed},{seed + len(arm)}" for arm in ("baseline", "β") for seed in range(3)]
    table.write_text("\n".join(["arm,seed,loss", *rows]), encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", write_through=True))
    assert compare([str(table)]) == 0
    assert rb"\u03b2" in written.getvalue()
