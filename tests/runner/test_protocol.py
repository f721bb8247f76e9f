"""The protocols' decisions, on made-up results."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagebench import Arm
from stagebench.options import FIRST_TUNING_SEED, Options
from stagebench.runner import grids
from stagebench.runner.reporting import doubts
from stagebench.runner.runs import Result
from stagebench.runner.study_protocol import Protocol
from tests.runner.tiny import mse, tiny_study

RATES = [0.001, 0.003, 0.01]


def carry_out(score, options=None, **study):
    """Returns the evidence and the distinct jobs. `score(arm, config, seed)` stands in for training."""
    jobs = {}

    def obtain(wanted):
        jobs.update({job.key: job for job in wanted})
        return [Result(score(j.candidate.arm, j.candidate.config, j.seed), "eager", "") for j in wanted]

    protocol = Protocol(tiny_study(**{"grid": {"lr": RATES}} | study), Options(**options or {}))
    return protocol.carry_out(obtain), list(jobs.values()), protocol


def best_at(rate):
    return lambda arm, config, seed: 1 + abs(math.log(config["lr"] / rate))


def rates_of(evidence, arm):
    return sorted({candidate.config["lr"] for candidate, _ in evidence.sweeps[arm].trials})


def test_stage2_tunes_on_the_first_four_seeds_and_reuses_them():
    def score(arm, config, seed):  # 0.01 is best on the tuning seeds, and far worse on the others
        return (1 - config["lr"]) if seed < 4 else config["lr"] * 1000

    evidence, jobs, protocol = carry_out(score, protocol="stage2")
    assert evidence.sweeps["tanh"].best.config == {"lr": 0.01}
    assert rates_of(evidence, "tanh") == RATES
    assert len(jobs) == 2 * (3 * 4 + 4) == sum(protocol.planned_runs().values())
    assert [result.value for result in evidence.compared["relu"]] == [0.99] * 4 + [10] * 4


def test_strict_never_compares_on_a_tuning_seed():
    evidence, jobs, protocol = carry_out(best_at(0.003))
    assert len(jobs) == 2 * (3 * 4 + 8) == sum(protocol.planned_runs().values())
    assert {job.seed for job in jobs if job.seed < FIRST_TUNING_SEED} == set(range(8))
    assert all(job.candidate.config == {"lr": 0.003} for job in jobs if job.seed < FIRST_TUNING_SEED)
    assert rates_of(evidence, "relu") == RATES


@pytest.mark.parametrize(
    ("best", "rates"),
    [
        (0.01, [*RATES, 0.03]),
        (0.03, [*RATES, 0.03, 0.09]),
        (100.0, [*RATES, 0.03, 0.09]),
        (1e-9, [0.000111, 0.000333, *RATES]),
    ],
)
def test_an_edge_in_one_arm_extends_both_twice_at_most(best, rates):
    evidence, _, _ = carry_out(lambda arm, c, seed: best_at(best if arm == "tanh" else 0.003)(arm, c, seed))
    assert rates_of(evidence, "tanh") == rates_of(evidence, "relu") == rates


@pytest.mark.parametrize("best", [0.003, 1.0])
def test_the_smaller_grid_gets_more_rates(best):
    evidence, _, _ = carry_out(best_at(best), idea=Arm("decay", grid={"wd": [0, 0.1]}))
    assert len(evidence.sweeps["relu"].trials) == len(evidence.sweeps["decay"].trials) >= 6
    assert set(RATES) < set(rates_of(evidence, "relu"))


@given(
    st.lists(
        st.tuples(st.sets(st.floats(1e-6, 10), min_size=1, max_size=4), st.integers(1, 4)),
        min_size=2,
        max_size=4,
    )
)
def test_equalised_grids_have_equal_trials_and_keep_their_values(arms):
    before = {str(i): {"lr": tuple(rates), "k": range(others)} for i, (rates, others) in enumerate(arms)}
    after = grids.equalised(before)
    assert len({grids.trial_count(grid) for grid in after.values()}) == 1
    for name, grid in after.items():
        assert set(before[name]["lr"]) <= set(grid["lr"])
        assert len(set(grid["lr"])) == len(grid["lr"])


def test_a_higher_metric_can_be_better_and_a_diverged_config_ranks_last():
    def score(arm, config, seed):
        return None if config["lr"] == 0.01 and seed == 2 else config["lr"]

    evidence, _, _ = carry_out(score, protocol="stage2", metric=mse, higher_is_better=True)
    assert evidence.sweeps["relu"].best.config == {"lr": 0.003}


@pytest.mark.parametrize(("effect", "seeds"), [(2.0, 8), (0.5, 16), (0.0, 64)])
def test_auto_adds_seeds_until_the_verdict_is_clear(effect, seeds):
    def score(arm, config, seed):
        noise = (1, -0.6, 0.4, -0.8)[seed % 4] * (0.7 if effect else 1)
        return best_at(0.003)(arm, config, seed) + (effect + noise if arm == "tanh" else 0)

    evidence, _, _ = carry_out(score, {"seeds": "auto", "controls": True}, controls=[Arm("control")])
    assert {len(results) for results in evidence.compared.values()} == {seeds}


def test_controls_get_the_ideas_budget_and_change_nothing_else():
    controls = [Arm("plain"), Arm("fussy", grid={"lr": [0.003]})]
    alone, jobs_alone, _ = carry_out(best_at(0.03), controls=controls)
    evidence, jobs, _ = carry_out(best_at(0.03), {"controls": True}, controls=controls)
    assert set(alone.compared) == {"relu", "tanh"}
    assert jobs[: len(jobs_alone)] == jobs_alone
    assert {len(sweep.trials) for sweep in evidence.sweeps.values()} == {5}
    assert rates_of(evidence, "plain") == rates_of(evidence, "tanh")


def test_an_arm_builds_on_its_source_at_the_sources_best_config():
    teacher = Arm("teacher", grid={"lr": [0.1, 0.2]})
    _, jobs, _ = carry_out(best_at(0.19), protocol="stage2", idea=Arm("student", source=teacher))
    sources = [job.candidate.source for job in jobs if job.candidate.arm == "student"]
    assert len(sources) == 16
    assert all(source.arm == "teacher" and source.config == {"lr": 0.2} for source in sources)


@pytest.mark.parametrize(
    ("seeds", "luck", "bias", "tuning_seeds", "idea_rate"),
    [
        ("auto", 1, 0, 8, 0.003),  # one lucky tuning seed is outvoted
        ("auto", 100, 0, 32, 0.01),
        ("auto", 0, 1, 4, 0.01),  # an idea that really prefers another rate costs nothing more
        (8, 1, 0, 8, 0.003),
        (8, 100, 0, 16, 0.01),
    ],
)
def test_strict_tunes_on_more_seeds_while_luck_may_have_split_the_arms(
    seeds, luck, bias, tuning_seeds, idea_rate
):
    def score(arm, config, seed):
        gift = (arm == "tanh") * (bias + luck * (seed == FIRST_TUNING_SEED))
        return {0.003: 1, 0.01: 1.2 - gift}.get(config["lr"], 9)

    evidence, _, protocol = carry_out(score, {"seeds": seeds}, grid={"lr": [*RATES, 0.03]})
    assert len(evidence.tuning_seeds) == len(evidence.sweeps["relu"].trials[0][1]) == tuning_seeds
    assert evidence.sweeps["tanh"].best.config == {"lr": idea_rate}
    doubted = "different configs" in " ".join(doubts(protocol, evidence))
    assert doubted == (luck > 0 and idea_rate == 0.01)
