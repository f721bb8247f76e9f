"""The main job and a ladder on a GPU, against the eager loop on that GPU.

The eager loop would take far too long, so one whole run of each arm is timed, and stands for all its steps.
"""

import contextlib
import json
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from stagebench.options import Options
from stagebench.run import main
from stagebench.runner.loading import locate
from stagebench.runner.runs import Result
from stagebench.runner.saving.replay import chosen_runs
from stagebench.runner.saving.store import RUNS, Store
from stagebench.runner.settings import configure, parse_assignments
from stagebench.runner.study_protocol import Protocol
from stagebench.studies import NAMES

LADDER = str(Path(__file__).parents[1] / "examples" / "ladder_squared_relu.py")
JOBS = {"main job": list(NAMES), "ladder": [LADDER]}
BRIEFLY = {"main job": ["epochs=1", "lr=0.01", "wd=0"], "ladder": ["steps=2", "trials=2"]}

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def studies_of(argument, assignments, out):
    """Each with its folder."""
    origin = locate(argument)
    with origin.importable():
        loaded = configure(origin.load(), parse_assignments(assignments)).study
    if tasks := getattr(loaded, "studies", None):
        return [(study, out / loaded.name / study.name) for study in tasks]
    return [(loaded, out / loaded.name)]


def eager_seconds(study, folder):
    with contextlib.closing(Store(folder)) as store:
        results = {key: Result(**run) for key, run in store.read(RUNS).items()}
    protocol = Protocol(study, Options(engine="eager", device="cuda"))
    a_step = {}
    for job, _ in chosen_runs(results, protocol.given.arms, of_each_config=False):
        start = time.perf_counter()
        [(_, result)] = protocol.worker.execute([job], lambda share: None)
        a_step[job.candidate.arm] = (time.perf_counter() - start) / steps_of(result)
    steps = Counter()
    for key, result in results.items():
        steps[json.loads(key)[1]] += steps_of(result)
    # A ladder also trains its baseline at other budgets, under other names.
    return sum(count * a_step.get(arm, a_step[study.baseline.name]) for arm, count in steps.items())


def steps_of(result):
    return result.losses_by_step[-1][0] if result.losses_by_step else 0


@pytest.mark.parametrize("name", JOBS)
def test_against_the_eager_loop(race, name, tmp_path):
    arguments, assignments = (JOBS[name], []) if race.timed else (JOBS[name][:1], BRIEFLY[name])
    flags = ["--device", "cuda", "--out", str(tmp_path)]
    flags += [] if race.timed else ["--seeds", "2", "--set", *assignments]
    seconds = {}

    def one_round():
        start = time.perf_counter()
        assert main([*arguments, *flags]) == 0
        seconds["ours"] = time.perf_counter() - start
        studies = [each for argument in arguments for each in studies_of(argument, assignments, tmp_path)]
        seconds["eager"] = sum(eager_seconds(*each) for each in studies)

    race.repeat(one_round, rounds=1)
    race.record(f"{name} on a GPU: against the eager loop", seconds["eager"] / seconds["ours"], target=10)
    race.note(f"{name} on a GPU: seconds", seconds["ours"])
