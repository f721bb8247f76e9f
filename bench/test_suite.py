"""The standard suite with one idea, the Lion of examples/optimisers.py, from start to exit."""

import json
import os
import subprocess
import sys
from functools import partial

from bench.results import ROOT

STUDY = """
from optimisers import lion
from stagebench import Arm, standard_suite

study = standard_suite("lion", idea=Arm("Lion", optimizer=lion), tasks={tasks})
"""


def test_the_standard_suite(race, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples") + os.pathsep + os.environ.get("PYTHONPATH", ""))
    (tmp_path / "study.py").write_text(STUDY.format(tasks=None if race.timed else ["table"]))
    size = [] if race.timed else ["--seeds", "2", "--set", "trials=1"]
    command = [sys.executable, "-m", "stagebench.run", "study.py", "--engine", "native", *size]
    seconds = race({"suite": partial(subprocess.run, command, cwd=tmp_path, check=True)}, 1, warm_up=False)
    report = json.loads((tmp_path / "results/lion/report.json").read_text())
    race.record("the standard suite with Lion: seconds", seconds["suite"], at_most=120)
    race.record(
        "the standard suite with Lion: runs", sum(task["runtime"]["runs"] for task in report["tasks"])
    )
