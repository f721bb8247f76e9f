"""Ranges and trials: the search's decisions on made-up results, and then a real study."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stagebench import Arm, InputError, Range, Study, audit, export, run, train
from tests.runner.test_protocol import best_at, carry_out, trials, values_of
from tests.runner.tiny import make_data, mlp, mse, read_report, tiny_study, write_study

RATES = Range(1e-3, 0.1)


def hartmann(x):
    """A standard test function on the unit cube, with four local minima. The lowest is -3.86278."""
    widths = np.array([[3, 10, 30], [0.1, 10, 35]] * 2)
    centres = np.array([[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]) / 1e4
    return float(-np.array([1, 1.2, 3, 3.2]) @ np.exp(-(widths * (x - centres) ** 2).sum(1)))


def test_forty_trials_come_within_two_percent_of_a_three_dimensional_optimum():
    def score(arm, config, seed):
        x = np.array([config[key] for key in "abc"])
        return hartmann(x if arm == "relu" else 1 - x[::-1])

    evidence, _, _ = carry_out(score, grid=dict.fromkeys("abc", Range(0, 1, log=False)), trials=40)
    assert trials(evidence) == {40}
    assert all(results[0].value < 0.98 * -3.86278 for results in evidence.compared.values())


@given(st.floats(1e-9, 1e9), st.floats(1.001, 1e6), st.booleans(), st.floats(0, 1))
def test_a_range_gives_values_inside_it_at_the_place_that_was_asked(low, ratio, log, place):
    searched = Range(low, low * ratio, log)
    assert searched.at(place) in searched and abs(searched.place_of(searched.at(place)) - place) < 2e-3


def test_whole_ends_give_whole_numbers_and_a_momentum_is_spaced_by_its_distance_from_one():
    assert [Range(16, 256).at(0.5), Range(0.9, 0.999).at(0.5)] == [64, 0.99]
    assert tiny_study(grid={"clip": Range(1, 2)}).grid["clip"].at(0.5) == pytest.approx(2**0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Range(0.1, 0.1), "is empty"),
        (lambda: Range(0.1, 0.01), "is empty"),
        (lambda: Range(0, 1), "cannot reach 0"),
        (lambda: Range(1, math.inf), "finite numbers"),
        (lambda: Range(1, 10, 5), "log=True or False"),
        (lambda: tiny_study(grid={"lr": [RATES]}), "give it alone"),
        (lambda: tiny_study(trials=0), "trials must be a whole number"),
        (lambda: tiny_study(trials=10**6), "too many"),
        (lambda: tiny_study(grid={"wd": Range(-1, 1, False)}).run(out=None), "wd must be a finite number"),
        (lambda: tiny_study(grid={"beta2": Range(0.9, 1.0)}).run(out=None), r"beta2 must be a number in"),
    ],
)
def test_a_bad_range_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("protocol", ["strict", "stage2"])
def test_arms_get_the_trials_whatever_their_keys_and_are_tuned_alike_each_time(protocol):
    ideas = [
        Arm("own key", grid={"k": Range(1, 3)}),
        Arm("lists", grid={"lr": [0.003, 0.01, 0.03], "k": range(9)}),
    ]
    study = {"idea": ideas, "grid": {"lr": RATES}, "trials": 9, "protocol": protocol}
    (evidence, jobs, _), (_, again, _) = (carry_out(best_at(0.01, 0.01), **study) for _ in "ab")
    assert trials(evidence) == {9} and jobs == again
    assert {type(k) for k in values_of(evidence, "own key", "k")} == {int}


@pytest.mark.parametrize("count", [1, 2, 5])
def test_fewer_trials_than_listed_configs_stay_among_them(count):
    grid = {"lr": [0.0003, 0.001, 0.003, 0.01, 0.03], "k": range(4)}
    evidence, _, _ = carry_out(best_at(0.003), grid=grid, trials=count)
    assert trials(evidence) == {count * (count > 1)} and set(values_of(evidence, "relu")) <= set(grid["lr"])


def test_a_baseline_with_a_list_gets_as_many_trials_and_its_weight_decay_reaches_the_idea():
    def score(arm, config, seed):
        return best_at(0.003)(arm, config, seed) + ("wd" not in config)

    evidence, _, _ = carry_out(score, idea=Arm("k", grid={"k": Range(0.1, 1)}))
    assert trials(evidence) == {24} and all("wd" in sweep.best.config for sweep in evidence.sweeps.values())


@pytest.mark.parametrize("owner", ["baseline", "idea"])
def test_a_range_of_weight_decays_is_searched_by_both_arms(owner):
    arm = Arm("relu" if owner == "baseline" else "tanh", mlp, grid={"wd": Range(0.01, 1)})
    evidence, _, _ = carry_out(best_at(0.003), trials=6, **{owner: arm})
    assert all(len(values_of(evidence, name, "wd")) > 3 for name in ("relu", "tanh"))


def test_a_rate_far_outside_its_range_is_found():
    evidence, _, _ = carry_out(best_at({"relu": 0.01, "tanh": 3}), grid={"lr": RATES}, trials=16)
    assert len(trials(evidence)) == 1 and 2 < evidence.sweeps["tanh"].best.config["lr"] < 4.5
    assert all(rate in RATES for rate in values_of(evidence, "relu")[:-1])


def test_the_luck_of_a_search_seldom_parts_two_equal_arms():
    def parted(number):
        def score(arm, config, seed):
            noise = random.Random(repr((number, arm, config["lr"], seed))).gauss(0, 0.01)
            return 1 + 0.05 * math.log(config["lr"] / 0.01) ** 2 + noise

        evidence, _, _ = carry_out(score, grid={"lr": RATES}, trials=7)
        return evidence.sweeps["relu"].best.config != evidence.sweeps["tanh"].best.config

    assert sum(map(parted, range(16))) <= 3


def test_beta2_is_the_second_of_the_betas():
    torch.manual_seed(0)
    data = make_data(0).train
    runs = [
        train(mlp, data, mse, steps=9, optimizer=optimizer, grid=grid, engine="eager")[0].losses[-1]
        for optimizer, grid in [
            ("adamw", {"betas": [(0.9, 0.1)]}),
            ("adamw", {"beta2": [0.1]}),
            (torch.optim.AdamW, {"beta2": [0.1]}),
            ("adamw", {}),
        ]
    ]
    assert runs[0] == runs[1] == runs[2] != runs[3]


def test_a_script_is_searched():
    def script(seed, x):
        value = (x - 0.3) ** 2 + random.Random(seed).random() / 100
        return {"validation": value, "test": value}

    arms = Arm("old", run=script), Arm("new", grid={"x": Range(0.5, 1, False)})
    study = Study("scripts", None, *arms, grid={"x": Range(0, 1, False)}, trials=6, higher_is_better=False)
    bench = study.run(out=None, seeds=2, quiet=True).report["bench_report"]
    assert bench["baseline"]["best_cfg"]["x"] < 0.5 <= bench["idea"]["best_cfg"]["x"]


def test_a_search_is_set_reported_audited_exported_and_resumed(tmp_path, capsys):
    file = write_study(tmp_path / "study.py")
    command = [file, "--out", str(tmp_path), "--protocol=strict", "--seeds=2", "--engine=eager", "--set"]
    command += ["lr=0.001..0.1", "batch_size=8..32", "trials=6"]
    assert run.main(command) == 0
    bench, page = read_report(tmp_path)["bench_report"], (tmp_path / "tiny/report.html").read_text()
    assert bench["protocol"]["ranges"]["idea"]["lr"] == {"low": 0.001, "high": 0.1, "log": True}
    assert len(bench["idea_sweep"]) == len(bench["baseline"]["sweep"]) >= 6
    assert all(label in page for label in ("Best metric by trial", "against lr", "against batch_size"))
    assert audit.main([str(tmp_path / "tiny/report.json")]) == 0
    capsys.readouterr()
    assert (
        export.main([str(tmp_path / "tiny"), "--format=svg"]) == 0 and ">trials<" in capsys.readouterr().out
    )
    assert run.main([*command, "--resume"]) == run.main([*command, "--dry-run"]) == 0
    again = read_report(tmp_path)["bench_report"]
    assert again["runtime"]["runs_reused"] == bench["runtime"]["runs"] and again["idea"] == bench["idea"]
