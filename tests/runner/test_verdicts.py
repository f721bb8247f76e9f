"""Studies whose verdict is known, with default settings wherever the case does not need others."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn

from stagebench import (
    Arm,
    InputError,
    Splits,
    Study,
    Suite,
    Track,
    digits_track,
    mnist1d_track,
    track_from_arrays,
)
from stagebench.findings import audit_report
from stagebench.studies import joint_missingness
from tests.runner.tiny import mlp as tiny_mlp
from tests.runner.tiny import mse, tiny_study


def result_of(study, **options):
    result = study.run(out=None, quiet=True, **options)
    assert not [finding for finding in audit_report(result.report) if finding.severity == "error"]
    return result


def bench_of(study, **options):
    return result_of(study, **options).report["bench_report"]


def mlp(data, width=32, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(data.inputs, width), activation(), nn.Linear(width, data.outputs))


class OneInput(nn.Linear):
    def __init__(self, column):
        super().__init__(1, 1)
        self.column = column

    def forward(self, x):
        return super().forward(x[:, self.column : self.column + 1])


def test_arms_that_are_equal_in_the_population_are_seldom_told_apart_on_one_table():
    def comparison(number):
        x0, x1, noise = np.random.default_rng(number).normal(size=(3, 1000))
        track = track_from_arrays(np.c_[x0, x1], x0 + x1 + noise)
        arms = Arm("x0", lambda: OneInput(0)), Arm("x1", lambda: OneInput(1))
        return bench_of(Study("null", track, *arms, grid={"lr": [0.1]}, epochs=4))["comparison"]

    found = [comparison(number) for number in range(20)]
    assert sum(c["p_value"] < 0.05 for c in found) <= 3 and sum(c["p_exact"] < 0.05 for c in found) >= 16


def test_no_two_row_orders_of_the_diabetes_data_give_opposite_verdicts():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    arms = Arm("linear", lambda: nn.Linear(10, 1)), Arm("mlp", lambda data: mlp(data))
    orders = (np.random.default_rng(number).permutation(len(y)) for number in range(10))
    tracks = (track_from_arrays(x[order], y[order], task="regression") for order in orders)
    verdicts = {
        result_of(Study("diabetes", track, *arms, grid={"lr": [0.02]}, epochs=20)).verdict for track in tracks
    }
    assert not {"helps", "harms"} <= verdicts


def test_a_built_in_study_is_tuned_on_validation_data():
    result = result_of(joint_missingness.study())
    bench = result.report["bench_report"]
    assert (bench["protocol"]["name"], bench["protocol"]["epochs"], result.verdict) == (
        "strict",
        12,
        "no_effect",
    )
    assert not set(bench["protocol"]["tuning_seeds"]) & set(bench["protocol"]["seeds"])


def test_dropout_helps_on_mnist1d_once_the_budget_is_found():
    def net(p):
        return nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Dropout(p), nn.Linear(128, 10))

    arms = (
        Arm("plain", lambda: net(0.0), grid={"lr": [0.003]}),
        Arm("dropout", lambda: net(0.4), grid={"lr": [0.01]}),
    )
    result = result_of(Study("dropout", mnist1d_track(), *arms), seeds=6)
    epochs = result.report["bench_report"]["protocol"]["epochs"]
    assert result.verdict == "helps" and epochs >= 64 and f"after {epochs} epochs" in result.report["verdict"]


def addition_modulo_23():
    a, b = torch.cartesian_prod(torch.arange(23), torch.arange(23)).T
    return torch.cat([F.one_hot(a), F.one_hot(b)], 1).float(), (a + b) % 23


@pytest.mark.parametrize("ready_made", [True, False])
def test_arms_at_chance_give_no_verdict(ready_made):
    track = track_from_arrays(*addition_modulo_23(), task="classification")
    track = (
        track if ready_made else Track("sums", track.data, lambda model, x, y: F.cross_entropy(model(x), y))
    )
    arms = Arm("plain", lambda data: mlp(data), optimizer="adamw"), Arm("decay", grid={"wd": [0.1]})
    result = result_of(Study("modulo", track, *arms, grid={"lr": [0.001]}))
    assert result.verdict == "inconclusive" and "neither arm learned anything" in result.report["verdict"]
    assert "neither arm learned anything" in str(result)


def test_a_metric_on_which_learning_is_worse_than_chance_still_gets_its_verdict():
    def recalled(model, x, y):
        return (model(x).argmax(1) == y).float().mean()

    arms = Arm("fast", lambda data: mlp(data)), Arm("slow", schedule=lambda step, steps: 0.1)
    settings = {
        "metric": recalled,
        "higher_is_better": False,
        "grid": {"lr": [0.01]},
        "epochs": 3,
        "select": "last",
    }
    assert result_of(Study("forget", digits_track(), *arms, **settings), seeds=6).verdict == "helps"


def test_a_pruned_model_is_tested_and_not_a_checkpoint_from_before():
    def prune(model, step, steps):
        if step >= 0.75 * steps:
            for weight in (model[0].weight, model[2].weight):
                weight.mul_(weight.abs() >= weight.abs().flatten().sort().values[int(0.98 * weight.numel())])

    arms = Arm("dense", lambda data: mlp(data)), Arm("pruned", after_step=prune)
    study = Study("prune", digits_track(metric="accuracy"), *arms, grid={"lr": [0.01]}, epochs=8)
    bench = bench_of(study, seeds=6)
    assert (
        bench["comparison"]["verdict"] == "idea worse (significant)" and bench["protocol"]["select"] == "last"
    )
    assert bench["idea"]["mean"] < 0.7 < 0.9 < bench["baseline"]["full"]["mean"]


def test_replay_is_judged_by_the_models_that_both_arms_end_with():
    def on(classes):
        def loss(model, x, y):
            chosen = (y >= classes.start) * (y < classes.stop) * 1.0
            return (F.cross_entropy(model(x), y, reduction="none") * chosen).mean()

        return loss

    def in_turn(second):
        def procedure(run):
            run.set(loss=on(range(5)))
            run.train(run.steps // 2)
            run.set(loss=on(second))
            run.train()

        return procedure

    arms = (
        Arm("none", lambda data: mlp(data), procedure=in_turn(range(5, 10))),
        Arm("replay", procedure=in_turn(range(10))),
    )
    bench = bench_of(
        Study("tasks", digits_track(metric="accuracy"), *arms, grid={"lr": [0.01]}, epochs=20), seeds=6
    )
    for results in (bench["baseline"]["full"], bench["idea"]):
        assert "best_epochs" not in results
        assert results["mean"] == pytest.approx(results["curve"]["validation"][-1], abs=0.05)
    assert bench["comparison"]["system_worked"]


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(30 * x)


def test_siren_keeps_its_own_initialisation():
    def net(activation):
        return nn.Sequential(
            nn.Linear(1, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, 1)
        )

    def siren():
        model = net(Sine)
        for layer in (model[2], model[4]):
            nn.init.uniform_(layer.weight, -math.sqrt(6 / 32) / 30, math.sqrt(6 / 32) / 30)
        return model

    x = torch.linspace(-1, 1, 1000)[:, None]
    track = track_from_arrays(x, torch.sin(8 * x) + torch.sin(47 * x) / 2, standardize=False)
    result = result_of(Study("siren", track, Arm("relu", lambda: net(nn.ReLU)), Arm("siren", siren)))
    assert result.verdict == "helps" and result.report["bench_report"]["idea"]["mean"] < 1e-3


@pytest.mark.parametrize("key", ["wd", "shrink"])
def test_adamw_under_a_new_name_does_not_win_by_its_weight_decay(key):
    optimizers = {
        "wd": lambda model, lr, wd: torch.optim.AdamW(model.parameters(), lr, weight_decay=wd),
        "shrink": lambda model, lr, shrink: torch.optim.AdamW(model.parameters(), lr, weight_decay=shrink),
    }
    idea = Arm("new", optimizer=optimizers[key], grid={key: [0.01, 0.1, 0.5]})
    baseline = Arm("AdamW", lambda data: mlp(data, 64), optimizer="adamw")
    bench = bench_of(Study("new", mnist1d_track(), baseline, idea, epochs=10))
    assert not bench["comparison"]["system_worked"] and bench["baseline"]["best_cfg"]["wd"] > 0.01
    assert len(bench["baseline"]["sweep"]) == len(bench["idea_sweep"])


def script(seed, lr, burn=0, fixed=True):
    if fixed:
        torch.manual_seed(1337)
    generator = None if fixed else torch.Generator().manual_seed(1337)
    return dict.fromkeys(("validation", "test"), torch.rand(burn + 1, generator=generator)[-1] + lr)


@pytest.mark.parametrize(
    ("baseline", "idea"),
    [
        (script, {"grid": {"burn": [2]}}),
        (script, {"run": lambda seed, lr: {"validation": lr, "test": torch.rand(())}}),
        (lambda seed, lr, burn=0: script(seed, lr, burn, fixed=False), {"grid": {"burn": [2]}}),
    ],
)
def test_a_script_whose_seeds_are_one_run_is_refused(baseline, idea):
    with pytest.raises(InputError, match="seeds are one run"):
        result_of(Study("fixed", None, Arm("old", run=baseline), Arm("new", **idea), higher_is_better=False))


def test_a_model_that_fixes_its_own_seed_is_refused_unless_all_arms_share_its_draw():
    def model(burn=0):
        torch.manual_seed(1337)
        torch.rand(burn)
        return tiny_mlp()

    with pytest.raises(InputError, match=r"calls torch.manual_seed\(1337\)"):
        result_of(tiny_study(baseline=Arm("old", model), idea=Arm("new", lambda: model(2))))
    assert result_of(tiny_study(baseline=Arm("old", model), idea=Arm("sgd", optimizer="sgd")), seeds=2)


def test_arms_that_train_alike_on_every_seed_give_no_verdict():
    def model(seed_of_its_own):
        built = nn.Linear(3, 1, bias=False)
        nn.init.normal_(built.weight, generator=torch.Generator().manual_seed(seed_of_its_own))
        return built

    x = torch.randn(96, 3, generator=torch.Generator().manual_seed(0))
    track = Track("line", Splits(*[(part, part[:, :1]) for part in x.split(32)]), mse)
    arms = Arm("one", lambda: model(1)), Arm("two", lambda: model(2))
    result = result_of(Study("fixed", track, *arms, grid={"lr": [0.01]}, epochs=2))
    assert result.verdict == "inconclusive" and "the seeds are one run" in result.report["verdict"]


def scripted(name, level, spread=0.01):
    def run(seed):
        return dict.fromkeys(("validation", "test"), level + spread * (-1) ** seed + 1e-4 * seed)

    return Arm(name, run=run)


def test_the_default_seeds_let_the_best_of_seven_ideas_win():
    ideas = [scripted("first", 0.10), *(scripted(f"other {k}", 1.73, 0.02 * k) for k in range(6))]
    result = result_of(Study("seven", None, scripted("plain", 1.73), ideas, higher_is_better=False))
    assert (result.verdict, result.report["bench_report"]["n_seeds"]) == ("helps", 9)
    assert "covers the seeds alone" in result.report["verdict"] and "covers the seeds alone" in str(result)


@pytest.mark.parametrize(("baseline", "idea", "spread"), [(0.9725, 0.9819, 0.015), (5.0, 4.9, 0.15)])
def test_a_gain_that_matters_and_is_not_significant_is_inconclusive(baseline, idea, spread):
    arms = scripted("old", baseline, 0), scripted("new", idea, spread)
    study = Study("gain", None, *arms, higher_is_better=idea > baseline)
    assert (result_of(study).verdict, result_of(study, protocol="stage2").verdict) == (
        "inconclusive",
        "no_effect",
    )


@pytest.mark.parametrize("ready_made", [True, False])
def test_a_classifier_s_report_shows_accuracy_beside_the_loss(ready_made):
    track = digits_track()
    track = (
        track if ready_made else Track("own", track.data, lambda model, x, y: F.cross_entropy(model(x), y))
    )
    arms = Arm("relu", lambda data: mlp(data)), Arm("sgd", optimizer="sgd")
    result = result_of(Study("digits", track, *arms, grid={"lr": [0.01]}, epochs=3), seeds=2)
    accuracy = result.report["bench_report"]["baseline"]["full"]["metrics"]["accuracy"]["mean"]
    assert 0.85 < accuracy < 1 and f"accuracy: relu {accuracy:.4g}" in str(result)
    assert "<th>accuracy</th>" in result._page()


DIGITS = digits_track()


@pytest.mark.parametrize(
    "parts",
    [
        {"loss": lambda model, x, y, data: F.cross_entropy(model(data.test[0]), data.test[1])},
        {
            "loss": lambda model, x, y: F.cross_entropy(
                model(DIGITS.data.test[0][:99]), DIGITS.data.test[1][:99]
            )
        },
        {"model": lambda data: mlp(data, len(data.test[0]))},
        {"after_step": lambda model, data: model(*data.test)},
        {"procedure": lambda run, data: (run.train(), list(data.test))},
    ],
)
def test_training_never_sees_the_test_split(parts):
    with pytest.raises(InputError, match=r"test_verdicts.py:\d+: training never sees the test split"):
        result_of(Study("leak", DIGITS, Arm("plain", lambda data: mlp(data)), Arm("cheat", **parts)))


def test_a_model_may_still_ask_how_many_classes_there_are():
    x, y = torch.randn(3, 8, 2, generator=torch.Generator().manual_seed(0)), torch.arange(24).view(3, 8) // 8
    track = Track("own", Splits(*zip(x, y, strict=True)), lambda model, x, y: F.cross_entropy(model(x), y))
    arms = Arm("one", lambda data: nn.Linear(2, data.outputs)), Arm("sgd", optimizer="sgd")
    assert bench_of(Study("s", track, *arms, epochs=1), seeds=1)["runtime"]["parameters"]["idea"] == 9


class Merging(nn.Linear):
    """Its adapter is part of the weight while it is evaluated."""

    def __init__(self, merges):
        super().__init__(3, 1)
        self.adapter, self.merges, self.merged = nn.Parameter(torch.zeros(1, 3)), merges, False

    def train(self, mode=True):
        if self.merges and self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.merged else self.weight + self.adapter, self.bias)


class Caching(nn.Linear):
    def __init__(self, caches):
        super().__init__(3, 1)
        self.caches, self.cache = caches, None

    def train(self, mode=True):
        self.cache = self.weight.detach().clone() if self.caches and not mode else None
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.cache is None else self.cache, self.bias)


@pytest.mark.parametrize("engine", ["eager", "vmap", "native"])
@pytest.mark.parametrize("module", [Merging, Caching])
def test_what_train_and_eval_do_and_undo_changes_no_result(module, engine):
    arms = {"baseline": Arm("plain", lambda: module(False)), "idea": Arm("own", lambda: module(True))}
    bench = bench_of(tiny_study(**arms, epochs=8, grid={"lr": [0.2]}), engine=engine, seeds=4)
    assert bench["idea"]["per_seed"] == pytest.approx(bench["baseline"]["full"]["per_seed"], rel=1e-4)
    assert bench["idea"]["best_epochs"] == bench["baseline"]["full"]["best_epochs"] != [8] * 4


def test_a_single_rate_stays():
    idea = Arm("parameter-free", optimizer="sgd", schedule=lambda step, steps: 0.01, grid={"lr": [1.0]})
    bench = bench_of(tiny_study(idea=idea, grid={"lr": [0.001, 0.003, 0.01]}), seeds=2)
    assert bench["protocol"]["grids"]["idea"]["lr"] == [1.0] == [bench["idea"]["best_cfg"]["lr"]]


def test_each_doubt_has_one_line_however_many_arms_and_tasks_share_it():
    result = result_of(Suite("short", [tiny_study(name=name, epochs=1) for name in "abc"]))
    lines = [line for line in str(result).splitlines() if "warning" in line]
    assert [line.split(":")[:2] for line in lines] == [
        [
            "  warning untuned",
            " on a, b, c, an arm ran at one learning rate, so another may change the verdict",
        ],
        [
            "  warning still_improving",
            " on a, b, c, training had not clearly levelled off, so a longer run may change the verdict",
        ],
    ]
    assert "after 1 epoch" in result.report["verdict"] and str(result.studies["a"]).count("warning") == 2
