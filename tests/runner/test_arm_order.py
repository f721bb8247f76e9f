"""One arm's settings must not reach another's runs."""

import os

import pytest

from stagebench import Arm
from tests.runner.tiny import bench_of, mlp, tiny_study


def test_an_arm_may_hold_a_setting_that_no_guard_sees(monkeypatch):
    monkeypatch.setenv("LR_FACTOR", "1")

    def arm(name, factor):
        def model():
            os.environ["LR_FACTOR"] = factor
            return mlp()

        def procedure(run):
            run.train(200, lr_factor=0)  # long enough for other runs to start
            run.train(4, lr_factor=float(os.environ["LR_FACTOR"]))

        return Arm(name, model, procedure=procedure)

    def per_seed(engine):
        study = tiny_study(protocol="stage2", baseline=arm("slow", "0.1"), idea=arm("fast", "3"))
        bench = bench_of(study, seeds=3, threads=2, engine=engine)
        return bench["baseline"]["full"]["per_seed"] + bench["idea"]["per_seed"]

    assert per_seed("native") == pytest.approx(per_seed("eager"), rel=1e-3)
