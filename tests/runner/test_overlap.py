"""Native arms share the cores, where that can change no result."""

import pytest
from torch import nn

from stagebench import Arm, InputError
from stagebench.runner.trainer import StudyTrainer
from tests.runner.tiny import bench_of, mlp, tiny_study

SETTINGS = {"factor": 1.0}


@pytest.fixture
def groups_at_once(monkeypatch):
    counts, in_turns = [], StudyTrainer._in_turns

    def counted(trainer, jobs):
        turns = in_turns(trainer, jobs)
        counts.extend(map(len, turns))
        return turns

    monkeypatch.setattr(StudyTrainer, "_in_turns", counted)
    return counts


def per_seed(study, **options):
    bench = bench_of(study, seeds=6, threads=2, **options)
    return [bench["baseline"]["full"]["per_seed"], bench["idea"]["per_seed"]]


def test_overlapping_arms_give_the_bits_of_one_after_another(groups_at_once, monkeypatch):
    study = tiny_study(protocol="stage2")
    together = per_seed(study, engine="native")
    assert set(groups_at_once) == {2}
    monkeypatch.setattr(StudyTrainer, "_in_turns", lambda trainer, jobs: [[[job]] for job in jobs])
    assert per_seed(study, engine="native") == together


def test_arms_that_set_a_global_go_one_after_another(groups_at_once):
    def arm(name, factor):
        def model():
            SETTINGS["factor"] = factor
            return mlp()

        def procedure(run):
            run.train(1)
            run.train(lr_factor=SETTINGS["factor"])

        return Arm(name, model, procedure=procedure)

    study = tiny_study(protocol="stage2", baseline=arm("slow", 0.1), idea=arm("fast", 3.0))
    native = per_seed(study, engine="native")
    assert set(groups_at_once) == {1}
    assert native == [pytest.approx(values, rel=1e-4) for values in per_seed(study, engine="eager")]


def test_a_late_mistake_names_its_own_arm(groups_at_once):
    study = tiny_study(protocol="stage2", baseline=Arm("brittle", lambda seed: nn.Linear(3 + seed // 3, 1)))
    with pytest.raises(InputError, match=r"^arm 'brittle': .*shapes"):
        per_seed(study, engine="compiled")
    assert groups_at_once == [2]
