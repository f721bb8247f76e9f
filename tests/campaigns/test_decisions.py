"""What a campaign decides, and on which data, without any training."""

import contextlib
import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bench import campaigns as simulation
from stagebench import Arm, InputError, Splits, Study, Track, ladder, standard_suite, track_from_arrays
from stagebench.campaigns import levels
from stagebench.campaigns.fingerprint import fingerprint
from stagebench.campaigns.ideas import Idea
from stagebench.campaigns.ledger import CampaignLedger
from stagebench.campaigns.lineage import Definition, Lineage
from stagebench.campaigns.referee import Contest, judge
from stagebench.campaigns.sealing import sealed, with_one_test_split
from stagebench.options import FIRST_TUNING_SEED, MOST_SEEDS
from stagebench.runner.inheritance import completed
from tests.runner.tiny import make_data, mlp, mse


@given(st.floats(1e-3, 0.99), st.integers(0, levels.MOST_CONFIRMATIONS - 1), st.none() | st.integers(1, 64))
def test_a_grant_can_be_won_within_its_level_on_seeds_of_its_own(fdr, earlier, seeds):
    grant = levels.grant(earlier, level := levels.level_after(earlier, fdr), seeds)
    assert len(grant.looks) * grant.alpha / 2 <= level * (1 + 1e-12)
    assert 2 / 2 ** grant.looks[0] < grant.alpha
    assert MOST_SEEDS <= grant.first_seed < grant.first_seed + grant.looks[-1] <= FIRST_TUNING_SEED
    assert grant.first_seed + grant.looks[-1] <= levels.grant(earlier + 1, level).first_seed


def test_the_levels_sum_to_the_bound():
    assert 0.0999 < math.fsum(levels.level_after(count, 0.1) for count in range(100_000)) < 0.1


def test_a_win_hands_its_level_on_and_a_restart_gets_no_new_seeds(tmp_path):
    with contextlib.closing(CampaignLedger(tmp_path)) as ledger:
        numbers = [ledger.begin(Idea(name, b""), name, 0).number for name in "abcd"]
        first = ledger.grant(numbers[0], 0.1, None)
        meanwhile = ledger.grant(numbers[1], 0.1, None)
        ledger.conclude(numbers[0], verdict="helps")
        after_a_win = ledger.grant(numbers[2], 0.1, None)
        assert first.alpha > meanwhile.alpha == after_a_win.alpha > ledger.grant(numbers[3], 0.1, None).alpha
        assert len({grant.first_seed for grant in (first, meanwhile, after_a_win)}) == 3
        assert ledger.grant(ledger.begin(Idea("renamed", b""), "b", 0).number, 0.1, 20) == meanwhile


@pytest.mark.parametrize("rows_luck", simulation.KINDS.values())
def test_null_ideas_are_cheap_and_real_ones_are_found(rows_luck):
    outcomes = [simulation.simulate("campaign", rows_luck, seed, 60) for seed in range(3)]
    study = simulation.simulate("separate studies", rows_luck, 0, 10)
    assert sum(each.false_wins for each in outcomes) == 0
    assert sum(each.true_wins for each in outcomes) >= sum(each.real for each in outcomes) / 2
    assert sum(each.runs_of_a_null for each in outcomes) / 3 <= study.runs_of_a_null / 3


def test_the_luck_of_shared_rows_wins_nothing():
    """It is five times the seeds' here, and in the idea's favour on the rows of the screen."""
    rulings = []
    for seed in range(12):
        world = simulation.World(seed, 0.05)
        world.propose(is_real=False)
        world.arms["idea"].luck[0] = -0.1
        (contest := Contest(simulation.protocol(), simulation.protocol(), world.obtain)).tune_baseline()
        rulings.append(judge([contest], lambda: levels.grant(0, levels.level_after(0, 0.1))))
    assert all(ruling.grant and not ruling.wins for ruling in rulings)


def study_on(track):
    return Study("s", track, Arm("a", mlp), Arm("b"))


def test_the_halves_of_the_validation_rows_share_no_group_and_hold_no_test_row():
    groups = torch.arange(40).repeat(5)
    x = torch.stack([groups.float(), torch.arange(200.0)], 1)
    track = track_from_arrays(x, torch.randn(200), groups=groups, task="regression", standardize=False)
    halves = sealed(study_on(track)).track.data
    tuning, judging = ({*split[0][:, 0].tolist()} for split in (halves.validation, halves.test))
    assert len(tuning) == len(judging) == len(halves.test_groups.unique()) == 4
    assert tuning | judging == {*track.data.validation[0][:, 0].tolist()}


def test_scattered_groups_must_be_known_for_the_validation_rows_too():
    rows = (torch.zeros(8, 3), torch.zeros(8, 1))
    with pytest.raises(InputError, match="validation_groups"):
        sealed(study_on(Track("t", Splits(rows, rows, rows, test_groups=torch.arange(8) % 4), mse)))


def test_seeds_that_cut_one_table_anew_all_get_one_cut():
    table = torch.randn(60, 3)

    def recut(seed):
        return Splits(*((part,) for part in table[torch.randperm(60)].chunk(3)))

    assert isinstance(with_one_test_split(Track("t", recut, mse)).data, Splits)
    assert with_one_test_split(Track("t", make_data, mse)).data is make_data


def shrunk(model, x, y, alpha):
    return alpha * mse(model, x, y)


def test_a_later_idea_builds_on_the_accepted_ones():
    first = Arm("first", mlp, schedule=lambda step, steps: 1.0)
    accepted = [
        Arm("loss", loss=shrunk, schedule=False, grid={"alpha": [1, 2]}),
        Arm("sgd", optimizer="sgd", grid={"lr": [0.1, 1.0], "momentum": [0.5, 0.9]}),
    ]
    best = {"c": {"lr": 1.0, "alpha": 2, "momentum": 0.9}}
    lineage = Lineage(Definition("c", Track("t", make_data, mse), first, {}), accepted, best)

    def arms_for(idea):
        study = completed(lineage.against(idea)[0])
        return study.baseline, study.ideas[0]

    baseline, idea = arms_for(Arm("sgd", lambda: mlp(nn.Tanh)))
    assert baseline.grid == idea.grid == {"lr": (0.1, 1.0), "alpha": (2,), "momentum": (0.9,)}
    assert (baseline.model, idea.loss, idea.optimizer, idea.schedule) == (mlp, shrunk, "sgd", None)
    assert arms_for(Arm("adam", optimizer="adam"))[1].grid == {"lr": (0.001, 0.003, 0.01), "alpha": (2,)}
    assert "alpha" not in arms_for(Arm("plain", loss=mse))[1].grid
    [final] = map(completed, lineage.against_the_first())
    assert (final.baseline.schedule, final.ideas[0].schedule) == (first.schedule, None)


@pytest.mark.parametrize(
    ("on", "keywords"), [(ladder, {"widths": [16]}), (standard_suite, {"tasks": "table"})]
)
def test_a_suites_recipe_follows_the_accepted_idea(on, keywords):
    definition = Definition("c", on, Arm("first", optimizer="adamw"), keywords)
    [before] = Lineage(definition).alone()
    lineage = Lineage(definition, [Arm("sgd", optimizer="sgd")], {before.name: {"lr": 0.1}})
    [study] = map(completed, lineage.against(Arm("clip", grid={"clip": [1.0]})))
    assert (study.baseline.optimizer, study.ideas[0].optimizer, study.steps) == ("sgd", "sgd", before.steps)
    assert (
        study.ideas[0].grid == {**study.baseline.grid, "clip": (1.0,)} and "beta2" not in study.baseline.grid
    )
    assert study.ideas[0].schedule is study.baseline.schedule is before.baseline.schedule


def test_a_fingerprint_follows_values_and_called_files_but_not_identity(tmp_path, monkeypatch):
    def make(scale, weights=torch.ones(2), names=frozenset("abc")):  # noqa: B008
        class Scaled(nn.Module):
            def forward(self, x):
                return scale * x * weights * len(names)

        return functools.partial(lambda depth: [Scaled() for _ in range(depth)], 2)

    assert fingerprint(make(1)) == fingerprint(make(1, torch.ones(2), frozenset("cba")))
    assert len({*map(fingerprint, [make(1), make(2), make(1, torch.zeros(2)), make(1, names={"a"})])}) == 4
    before = fingerprint(command := f"python {(program := tmp_path / 'train.py')} --fast")
    program.write_text("lr = 1")
    assert fingerprint(command) != before
    before = fingerprint("RATE")
    monkeypatch.setenv("RATE", "2")
    assert fingerprint("RATE") != before
