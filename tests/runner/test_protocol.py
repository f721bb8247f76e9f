"""The protocols' decisions, on made-up results."""

import math
import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagebench import Arm
from stagebench.options import FIRST_TUNING_SEED, Options
from stagebench.runner.runs import Result
from stagebench.runner.study_protocol import Protocol
from tests.runner.tiny import mlp, mse, tiny_study

RATES = [0.001, 0.003, 0.01]


def carry_out(score, options=None, rounds=None, **study):
    """Returns the evidence and the distinct jobs. `score(arm, config, seed)` stands in for training.

    A budget that is being found reaches it as the config's `epochs`.
    """
    jobs = {}

    def obtain(wanted):
        if rounds is not None and any(job.key not in jobs for job in wanted):
            rounds.append(len(wanted))
        jobs.update({job.key: job for job in wanted})
        configs = [{**job.candidate.config, "epochs": job.candidate.epochs} for job in wanted]
        return [
            Result(score(j.candidate.arm, c, j.seed), "eager", "")
            for j, c in zip(wanted, configs, strict=True)
        ]

    protocol = Protocol(tiny_study(**{"grid": {"lr": RATES}} | study), Options(**options or {}))
    return protocol.carry_out(obtain), list(jobs.values()), protocol


def best_at(rate, noise=0.0):
    def score(arm, config, seed):
        own = rate[arm] if isinstance(rate, dict) else rate
        return (
            1 + abs(math.log(config["lr"] / own)) + random.Random(repr((arm, config, seed))).gauss(0, noise)
        )

    return score


def values_of(evidence, arm, key="lr"):
    return sorted({each.config[key] for each, _ in evidence.sweeps[arm].trials if key in each.config})


def trials(evidence):
    return {len(sweep.trials) for sweep in evidence.sweeps.values()}


def test_stage2_tunes_on_the_first_four_seeds_and_reuses_them():
    def score(arm, config, seed):  # 0.01 is best on the tuning seeds, and far worse on the others
        return (1 - config["lr"]) if seed < 4 else config["lr"] * 1000

    evidence, jobs, protocol = carry_out(score, protocol="stage2")
    assert evidence.sweeps["tanh"].best.config == {"lr": 0.01}
    assert values_of(evidence, "tanh") == RATES
    assert len(jobs) == 2 * (3 * 4 + 4) == sum(protocol.planned_runs().values())
    assert [result.value for result in evidence.compared["relu"]] == [0.99] * 4 + [10] * 4


def test_strict_never_compares_on_a_tuning_seed_and_a_clear_winner_takes_one_round():
    evidence, jobs, protocol = carry_out(best_at(0.003), rounds=(rounds := []))
    assert len(jobs) == 2 * (3 * 2 + 8) == sum(protocol.planned_runs().values()) and rounds == [12, 16]
    assert {job.seed for job in jobs if job.seed < FIRST_TUNING_SEED} == set(range(8))
    assert all(job.candidate.config == {"lr": 0.003} for job in jobs if job.seed < FIRST_TUNING_SEED)
    assert values_of(evidence, "relu") == RATES


@pytest.mark.parametrize(
    ("best", "added"),
    [
        (0.01, [0.03]),
        (0.03, [0.03, 0.09, 0.27]),
        (1e9, [0.03, 0.09, 0.27, 0.81, 2.43, 7.29, 21.9]),
        (1e-4, [3.7e-5, 0.000111, 0.000333]),
    ],
)
def test_an_arm_goes_past_its_own_edge_and_the_other_gets_as_many_trials(best, added):
    evidence, _, _ = carry_out(best_at({"tanh": best, "relu": 0.003}), rounds=(rounds := []))
    assert values_of(evidence, "tanh") == sorted(RATES + added) and len(rounds) <= 5
    assert trials(evidence) == {len(RATES + added)} and values_of(evidence, "relu") == RATES


def test_spare_trials_go_to_weight_decay_before_more_rates():
    def tried(ks):
        evidence, _, _ = carry_out(best_at(0.003), idea=Arm("k", grid={"k": range(ks)}))
        assert trials(evidence) == {3 * ks}
        return values_of(evidence, "relu", "wd"), values_of(evidence, "relu")

    assert tried(2) == tried(4) == ([1e-4, 1e-3, 1e-2], RATES)
    assert set(RATES) < set(tried(6)[1])


def test_a_weight_decay_that_the_baseline_gains_by_is_raised_and_reaches_the_idea():
    def score(arm, config, seed):
        return best_at(0.003)(arm, config, seed) + abs(math.log(config.get("wd", 1e-9) / 0.03)) / 10

    evidence, _, _ = carry_out(score, idea=Arm("k", grid={"k": [1, 2]}))
    assert {sweep.best.config["wd"] for sweep in evidence.sweeps.values()} == {0.03}
    assert len(trials(evidence)) == 1


def two_optimizers(model, lr):
    return [torch.optim.SGD(model[0].parameters(), lr), torch.optim.SGD(model[2].parameters(), lr)]


@pytest.mark.parametrize(
    ("baseline", "idea", "decays"),
    [
        ({}, {"optimizer": "adamw"}, [0.02, 0.2]),
        (
            {"optimizer": lambda model: torch.optim.AdamW(model.parameters())},
            {"optimizer": "adamw"},
            [0.02, 0.2],
        ),
        ({"optimizer": two_optimizers}, {"optimizer": "adamw"}, []),  # it could not say where wd goes
        ({"grid": {"wd": [0]}}, {"optimizer": "adamw"}, [0]),
        ({}, {}, []),  # weight decay is the idea
    ],
)
def test_the_baseline_tries_the_weight_decays_that_an_idea_tunes(baseline, idea, decays):
    arms = {"baseline": Arm("relu", mlp, **baseline), "idea": Arm("new", grid={"wd": [0.02, 0.2]}, **idea)}
    evidence, _, _ = carry_out(best_at(0.003), **arms)
    assert values_of(evidence, "relu", "wd") == decays and trials(evidence) == {6}


def test_an_idea_gets_no_weight_decay_that_the_baseline_never_tried():
    evidence, _, _ = carry_out(best_at({"relu": 0.03, "tanh": 0.003}))
    assert trials(evidence) == {6} and not values_of(evidence, "tanh", "wd")


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sets(st.floats(1e-6, 10), min_size=2, max_size=4), st.integers(1, 4)),
        min_size=2,
        max_size=4,
    ),
    st.floats(1e-7, 100),
    st.sampled_from([0, 0.05, 2]),
)
def test_arms_get_equal_trials_keep_their_values_and_are_tuned_alike_each_time(grids, best, noise):
    arms = [
        Arm(str(i), mlp, grid={"lr": sorted(rates), "k": range(ks)}) for i, (rates, ks) in enumerate(grids)
    ]
    (evidence, jobs, _), (_, again, _) = (
        carry_out(best_at(best, noise), baseline=arms[0], idea=arms[1:]) for _ in "ab"
    )
    assert len(trials(evidence)) == 1 and jobs == again
    for arm in arms:
        assert set(arm.grid["lr"]) <= set(values_of(evidence, arm.name))


def test_a_near_tie_gets_more_seeds_and_the_rest_of_the_grid_does_not():
    def score(arm, config, seed):
        noise = 0.3 * (-1) ** (seed + (config["lr"] == 0.01))
        return 1 + noise if config["lr"] in (0.003, 0.01) else 9 + noise

    evidence, _, _ = carry_out(score, grid={"lr": [0.0003, *RATES, 0.03]})
    assert [len(results) for _, results in evidence.sweeps["relu"].trials] == [2, 2, 8, 8, 2]
    assert len(evidence.tuning_seeds) == 8


def test_luck_seldom_gives_two_equal_arms_different_configs_and_a_real_taste_is_kept():
    def parted(number, taste):
        def score(arm, config, seed):
            mean = {0.003: 1, 0.01: 1.02 - taste * (arm == "tanh")}.get(config["lr"], 2)
            return mean + random.Random(repr((number, arm, config["lr"], seed))).gauss(0, 0.02)

        evidence, _, _ = carry_out(score, grid={"lr": [*RATES, 0.03]})
        return evidence.sweeps["relu"].best.config != evidence.sweeps["tanh"].best.config

    assert sum(parted(number, 0) for number in range(200)) <= 12  # else about a quarter
    assert sum(parted(number, 0.1) for number in range(50)) >= 38  # the baseline itself is lucky in the rest


def test_a_higher_metric_can_be_better_and_a_diverged_config_ranks_last():
    def score(arm, config, seed):
        return None if config["lr"] == 0.01 and seed == 2 else config["lr"]

    evidence, _, _ = carry_out(score, protocol="stage2", metric=mse, higher_is_better=True)
    assert evidence.sweeps["relu"].best.config == {"lr": 0.003}


def test_where_the_leaders_diverge_on_a_later_seed_an_earlier_loser_comes_back():
    def score(arm, config, seed):
        if config["lr"] > 0.003:
            return None if seed == FIRST_TUNING_SEED + 3 else 1 + (seed + int(config["lr"] * 100) // 2) % 2
        return 5 if config["lr"] == 0.003 else 9

    evidence, _, _ = carry_out(score, grid={"lr": [*RATES, 0.03]})
    assert evidence.sweeps["relu"].best.config == {"lr": 0.003}


@pytest.mark.parametrize(("effect", "seeds"), [(2.0, 8), (0.5, 16), (0.0, 64)])
def test_auto_adds_seeds_until_the_verdict_is_clear(effect, seeds):
    def score(arm, config, seed):
        noise = (1, -0.6, 0.4, -0.8)[seed % 4] * (0.7 if effect else 1)
        return best_at(0.003)(arm, config, seed) + (effect + noise if arm == "tanh" else 0)

    evidence, _, _ = carry_out(score, {"seeds": "auto", "controls": True}, controls=[Arm("control")])
    assert {len(results) for results in evidence.compared.values()} == {seeds}


def test_controls_get_the_ideas_trials_and_change_nothing_else():
    controls = [Arm("plain"), Arm("fussy", grid={"lr": [0.03, 0.1]})]
    alone, jobs_alone, _ = carry_out(best_at(0.03, 0.1), controls=controls)
    evidence, jobs, _ = carry_out(best_at(0.03, 0.1), {"controls": True}, controls=controls)
    assert set(alone.compared) == {"relu", "tanh"} and jobs[: len(jobs_alone)] == jobs_alone
    assert alone.sweeps.items() <= evidence.sweeps.items() and trials(evidence) == {6}


@pytest.mark.parametrize(("protocol", "rate"), [("stage2", 0.2), ("strict", 0.6)])
def test_an_arm_builds_on_its_source_at_the_sources_best_config(protocol, rate):
    idea = Arm("student", source=Arm("teacher", grid={"lr": [0.1, 0.2]}))
    _, jobs, _ = carry_out(best_at(0.6), protocol=protocol, idea=idea)
    sources = [job.candidate.source for job in jobs if job.candidate.arm == "student"]
    assert sources and all(source.arm == "teacher" and source.config == {"lr": rate} for source in sources)


def found_for(curves, **study):
    """Each arm's loss is a function of the doublings so far. The tiny study's first budget is 50 epochs."""

    def score(arm, config, seed):
        return curves[arm](math.log2(config["epochs"] / 50)) * (1 + 1e-3 * (seed % 3))

    evidence, jobs, _ = carry_out(score, epochs=None, grid={"lr": [0.01]}, **study)
    assert Counter(job.candidate.epochs for job in jobs if job.seed < 8) == {evidence.found.epochs: 16}
    return evidence.found.epochs // 50, evidence.pairs[0].withheld


@pytest.mark.parametrize(
    ("baseline", "idea", "expected"),
    [
        (lambda k: 1, lambda k: 1, (2, None)),
        (lambda k: 1, lambda k: max(0.8, 1.4 - 0.2 * k), (16, None)),
        (lambda k: 1 + 0.5**k, lambda k: 1, (64, None)),
        (lambda k: 0.9**k, lambda k: 0.8 * 0.9**k, (128, "not_levelled")),
        (lambda k: 1, lambda k: 1.1 - 1e-4 * 2**k, (128, "not_levelled")),  # a slow start
        (lambda k: 1, lambda k: [2, 1.9, 1.5, 1.2, 1.2][int(k)], (16, None)),
        (lambda k: 0.9**k, lambda k: 0.01 * 0.9**k, (4, None)),  # no budget in reach would close this gap
    ],
)
def test_the_budget_doubles_until_both_arms_have_levelled_off(baseline, idea, expected):
    assert found_for({"relu": baseline, "tanh": idea}) == expected


def test_runs_that_are_tested_as_they_end_are_not_trained_too_long():
    curves = {"relu": lambda k: [2, 1, 1.5][int(k)], "tanh": lambda k: 1}
    assert found_for(curves, select="last") == (2, None) and found_for(curves) == (4, None)


def test_weight_decays_that_the_user_listed_are_shared_and_not_extended():
    def score(arm, config, seed):
        return (
            best_at(0.003)(arm, config, seed)
            + (config.get("wd", 1) > 0) * (arm == "other")
            - config.get("wd", 0) / 2
        )

    ideas = [Arm("new", optimizer="adamw", grid={"wd": [0, 0.2]}), Arm("other", optimizer="sgd")]
    evidence, _, _ = carry_out(score, idea=ideas)
    assert [values_of(evidence, arm, "wd") for arm in ("relu", "new", "other")] == [[0, 0.2]] * 3


def test_an_idea_keeps_a_config_that_is_better_by_less_than_the_margin_where_the_seeds_agree():
    def score(arm, config, seed):
        liked = {"relu": 0.003, "tanh": 0.01}[arm]
        mean = 1 if config["lr"] == liked else 1.015 if config["lr"] in (0.003, 0.01) else 2
        return mean + random.Random(repr((arm, config["lr"], seed))).gauss(0, 0.002)

    evidence, _, _ = carry_out(score, grid={"lr": [*RATES, 0.03]})
    assert [evidence.sweeps[arm].best.config["lr"] for arm in ("relu", "tanh")] == [0.003, 0.01]
