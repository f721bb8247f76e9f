"""From a user's table to a report, and back through audit and compare."""

import json

import numpy as np
import pytest

from stagebench import audit, compare, run

STUDY = """
from torch import nn
from stagebench import Arm, Study, track_from_file

def mlp(activation):
    return lambda: nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 1))

track = track_from_file("table.csv", "y")
study = Study("tiny", track, baseline=Arm("relu", mlp(nn.ReLU)), idea=Arm("tanh", mlp(nn.Tanh)), epochs=2)
"""


@pytest.mark.parametrize("protocol", ["strict", "stage2"])
def test_a_real_report_passes_the_audit_and_agrees_with_compare(tmp_path, monkeypatch, capsys, protocol):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(100, 2))
    np.savetxt("table.csv", np.c_[x, np.sin(x[:, 0])], delimiter=",", header="a,b,y")
    (tmp_path / "tiny.py").write_text(STUDY)
    assert run.main(["tiny.py", "--compiled", "--protocol", protocol]) == 0
    assert audit.main(["results/tiny/report.json", "results/tiny/bench_report.json"]) == 0

    bench = json.loads((tmp_path / "results/tiny/bench_report.json").read_text(encoding="utf-8"))
    arms = {"baseline": bench["baseline"]["full"]["per_seed"], "idea": bench["idea"]["per_seed"]}
    (tmp_path / "arms.json").write_text(json.dumps(arms))
    capsys.readouterr()
    assert (
        compare.main(
            ["arms.json", "--json", "--lower-is-better", "--margin", str(bench["comparison"]["margin"])]
        )
        == 0
    )
    compared = json.loads(capsys.readouterr().out)
    # Under strict the report's interval also covers the test rows, which a table of values cannot show.
    for key in ("per_seed_diffs", "p_exact", *["ci95", "seeds_needed"] * (protocol == "stage2")):
        assert compared[key] == bench["comparison"][key]

    bench["idea"]["per_seed"][3] *= 1.001
    (tmp_path / "changed.json").write_text(json.dumps(bench))
    assert audit.main(["changed.json"]) == 1
