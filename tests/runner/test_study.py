"""Studies from Python, really trained."""

import ast
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import stagebench
from stagebench import Arm, InputError, Signature, Splits, Study, Track, train
from stagebench.runner.inheritance import copy_initial_values
from stagebench.runner.seeding import make_data
from stagebench.runner.settings import configure
from tests.runner.tiny import bench_of, mlp, mse, tiny_study


def score(model, split):
    with torch.no_grad():
        return float(mse(model, *split))


def collecting(measure):
    """A signature whose figures are the two arms' measurements."""
    return Signature("", measure, lambda baseline, idea: ({"baseline": baseline, "idea": idea}, True))


def residual(model, x, y):
    """Of the equation du/dx0 = y, as in a physics-informed model."""
    x.requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x)
    return (slope[:, :1] - y).square().mean()


def functional_residual(model, x, y):
    slope = torch.func.grad(lambda x: model(x).sum())(x)
    return ((slope[:, :1] - y).numpy() ** 2).mean()


def gradient_norm(model, x, y):
    mse(model, x, y).backward()
    return model[0].weight.grad.norm()


def functional_gradient_norm(model, x, y):
    with torch.enable_grad():
        return torch.autograd.grad(mse(model, x, y), model[0].weight)[0].norm()


@pytest.mark.parametrize("engine", ["eager", "vmap", "native"])
@pytest.mark.parametrize(
    "metrics",
    [(residual, functional_residual), (gradient_norm, functional_gradient_norm)],
    ids=["x", "weights"],
)
def test_a_metric_may_differentiate(engine, metrics):
    found, expected = (
        bench_of(tiny_study(metric=metric, higher_is_better=False), engine=engine)["idea"]["per_seed"]
        for metric in metrics
    )
    assert found == pytest.approx(expected, rel=1e-5)


def test_stage2_reports_the_test_metric_of_the_last_model():
    study = tiny_study(protocol="stage2")
    runs = train(
        mlp,
        lambda seed: make_data(study.track, seed).train,
        mse,
        seeds=range(5),
        grid={"lr": [0.01]},
        epochs=2,
        batch_size=16,
        engine="eager",
    )
    expected = [score(run.model, make_data(study.track, run.seed).test) for run in runs]
    baseline = bench_of(study, seeds=5)["baseline"]
    assert baseline["full"]["per_seed"] == pytest.approx(expected, rel=1e-5)
    assert baseline["sweep"][0]["mean"] == pytest.approx(np.mean(expected[:4]), rel=1e-5)


def drifting_study(**changes):
    """One number that SGD raises by 1 an epoch. Validation wants 2, the test split 5, training infinity."""
    ones = torch.ones(4, 1)
    track = Track(
        "drift",
        Splits((ones, ones), (ones, 2 * ones), (ones, 5 * ones)),
        loss=lambda model, x, y: -model(x).mean(),
        metric=mse,
    )

    def zero():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    parts = {"idea": Arm("same"), "grid": {"lr": [1.0]}, "epochs": 4} | changes
    return Study("drift", track, Arm("sgd", zero, optimizer="sgd"), **parts)


def test_strict_tunes_on_validation_and_tests_the_best_epoch():
    signature = collecting(lambda run, data: {"weight": run.model.weight.sum()})
    bench = bench_of(drifting_study(signature=signature, grid={"lr": [1.0], "wd": [0.0, 1.0]}))
    assert bench["baseline"]["sweep"][0]["mean"] == 0
    assert bench["baseline"]["full"]["per_seed"] == [9, 9]
    assert bench["baseline"]["full"]["best_epochs"] == [2, 2]
    assert bench["mechanism_signature"]["observed"]["idea"] == [{"weight": 2}] * 2
    assert bench_of(drifting_study(select="last"))["idea"]["per_seed"] == [1, 1]
    assert bench_of(drifting_study(), protocol="stage2")["idea"]["per_seed"] == [1, 1]


def test_the_best_epoch_follows_the_metrics_direction():
    bench = bench_of(drifting_study(metric=lambda model, x, y: -mse(model, x, y), higher_is_better=True))
    assert bench["idea"]["per_seed"] == [-9, -9]
    assert bench["metric_direction"] == "higher is better"


def test_even_the_best_point_is_none_from_before_a_procedure_changed_the_model():
    def halve_at_the_end(run):
        run.train()
        run.model.weight.data /= 8

    def replace_late(run):
        run.train(epochs=2)
        model = nn.Linear(1, 1, bias=False)
        model.load_state_dict(run.model.state_dict())
        run.replace(model)
        run.train()

    ideas = [Arm("shrunk", procedure=halve_at_the_end), Arm("replaced", procedure=replace_late)]
    bench = bench_of(drifting_study(idea=ideas, select="best"))
    assert bench["idea"]["per_seed"] == [4.5**2] * 2
    assert bench["other_ideas"][0]["per_seed"] == [2**2] * 2


def deeper():
    """The baseline's layers under their names, built after one more has drawn from the stream."""
    extra, model = nn.Linear(1, 1), mlp()
    model[1].extra = extra
    return model


@pytest.mark.parametrize("copy_init", [True, False, None])
def test_an_arm_keeps_its_own_initial_weights_unless_it_asks_for_the_baselines(copy_init):
    bench = bench_of(tiny_study(idea=Arm("deeper", deeper, copy_init=copy_init), protocol="stage2"))
    assert (bench["idea"]["per_seed"] == bench["baseline"]["full"]["per_seed"]) == bool(copy_init)


def test_initial_values_skip_buffers_other_kinds_of_layer_and_a_sources_weights():
    baseline, model, trained = (
        nn.Sequential(nn.Linear(2, 2), last, nn.Linear(2, 2))
        for last in (nn.Linear(2, 2), nn.LayerNorm(2), nn.Identity())
    )
    baseline.register_buffer("mask", torch.ones(2))
    model.register_buffer("mask", torch.zeros(2))
    model[2].load_state_dict(trained[2].state_dict())
    copy_initial_values(baseline, model, trained)
    assert torch.equal(model[0].weight, baseline[0].weight)
    assert not model[1].bias.any() and not model.mask.any()
    assert torch.equal(model[2].weight, trained[2].weight)


def test_several_ideas_share_one_baseline_and_are_holm_corrected():
    study = tiny_study(protocol="stage2")
    bench = bench_of(dataclasses.replace(study, idea=[study.idea, Arm("frozen", grid={"lr": [0]})]), seeds=6)
    assert bench["runtime"]["runs"] == 3 * 6
    first, second = bench["comparison"], bench["other_ideas"][0]["comparison"]
    assert min(first["p_holm"], second["p_holm"]) == 2 * min(first["p_value"], second["p_value"])


@pytest.mark.parametrize("protocol", ["stage2", "strict"])
def test_a_source_is_that_arms_run_on_the_same_seed_and_its_cost_counts(protocol):
    baseline = Arm("relu", mlp)
    heir = Arm("heir", lambda source: source.model, grid={"lr": [0]}, source=baseline)
    bench = bench_of(tiny_study(baseline=baseline, idea=heir, protocol=protocol))
    assert bench["idea"]["per_seed"] == pytest.approx(bench["baseline"]["full"]["per_seed"], rel=1e-6)
    flops = bench["runtime"]["training_flops"]
    assert flops["idea"] == 2 * flops["baseline"] > 0
    assert "unequal_cost" in [warning["code"] for warning in bench["warnings"]]


def test_an_heir_trains_in_training_mode_though_its_source_comes_in_evaluation_mode():
    def loss(model, x, y):
        assert model.training
        return mse(model, x, y)

    baseline = Arm("relu", mlp)
    heir = Arm("heir", lambda source: source.model, loss=loss, source=baseline)
    assert bench_of(tiny_study(baseline=baseline, idea=heir))["idea"]["mean"] > 0


def test_a_teacher_of_the_baseline_serves_the_idea_too():
    def distil(model, x, y, source, weight=0.5):
        return mse(model, x, y) + weight * mse(model, x, source.model(x).detach())

    baseline = Arm("half", mlp, loss=distil, source=Arm("teacher"))
    bench = bench_of(
        tiny_study(baseline=baseline, idea=Arm("full", grid={"weight": [1.0]}), protocol="stage2")
    )
    assert bench["idea"]["per_seed"] != bench["baseline"]["full"]["per_seed"]
    assert bench["runtime"]["training_flops"]["idea"] == bench["runtime"]["training_flops"]["baseline"]


def test_a_diverged_run_stays_in_the_report_and_takes_its_heirs_with_it():
    wild = Arm("wild", optimizer="sgd", grid={"lr": [1e30]})
    study = tiny_study(
        idea=wild,
        controls=[Arm("heir", source=wild)],
        signature=collecting(lambda run, data: {"seed": run.seed}),
        protocol="stage2",
    )
    bench = bench_of(study, controls=True)
    assert bench["idea"]["per_seed"] == bench["controls"][0]["per_seed"] == [None, None]
    assert not bench["mechanism_signature"]["confirmed"]
    assert "diverged" in [warning["code"] for warning in bench["warnings"]]


def test_the_signature_sees_every_compared_seed_at_the_best_config():
    signature = collecting(
        lambda run, data: {"seed": run.seed, "lr": run.config["lr"], "rows": len(data.test[0])}
    )
    bench = bench_of(tiny_study(signature=signature, grid={"lr": [0, 0.03]}, protocol="stage2"), seeds=5)
    assert bench["mechanism_signature"]["observed"]["idea"] == [
        {"seed": s, "lr": 0.03, "rows": 16} for s in range(5)
    ]


def test_costs_are_counted_for_each_arm():
    wide = Arm("wide", lambda: nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1)))
    runtime = bench_of(tiny_study(idea=wide, protocol="stage2"))["runtime"]
    assert runtime["parameters"] == {"baseline": 41, "idea": 81}
    assert runtime["flops_per_step"]["idea"] == 2 * runtime["flops_per_step"]["baseline"] > 0
    assert runtime["activation_bytes"]["idea"] > runtime["activation_bytes"]["baseline"] > 0
    assert min(runtime["arm_wall_s"].values()) > 0


def test_a_study_repeats_and_leaves_the_callers_random_state_alone():
    study = tiny_study(
        metric=lambda model, x, y: mse(model, x + torch.randn_like(x), y), higher_is_better=False
    )
    torch.manual_seed(1)
    first = bench_of(study)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(1).get_state())
    torch.manual_seed(2)
    assert bench_of(study) | {"runtime": None} == first | {"runtime": None}


def test_the_result_shows_itself_in_a_terminal_and_in_a_notebook(tmp_path):
    name = "[bold]<b>\x1b[31m"
    result = tiny_study(idea=Arm(name), protocol="stage2").run(engine="eager", out=tmp_path, seeds=2)
    assert (result.folder / "report.html").is_file()
    assert result.verdict == result.report["practical_verdict"] == "no_effect"
    assert "[bold]<b>\\x1b[31m" in str(result)
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Arm(mlp), "starts with its name"),
        (lambda: Arm("a", mlp()), "builds a new model"),
        (lambda: Arm("a", grid={"act": [nn.ReLU]}), "give a name"),
        (lambda: Arm("a", grid={"lr": [0.1, 0.1]}), "twice"),
        (lambda: Arm("a", grid={"size": [[1, 2], (1, 2)]}), "twice"),
        (lambda: Arm("a", grid={"width": range(10**9)}), "over 100,000 values for 'width'"),
        (lambda: tiny_study(grid=dict.fromkeys(("lr", "wd"), range(10**4))), "100,000,000 configs"),
        (lambda: tiny_study(name="index.html"), "cannot be named index.html"),
        (lambda: tiny_study(name="Index.HTML"), "cannot be named index.html"),
        (lambda: tiny_study(name="../up"), "becomes a folder"),
        (lambda: tiny_study(idea=Arm("relu")), "two arms are named"),
        (lambda: tiny_study(idea=[]), "at least one idea"),
        (lambda: tiny_study(baseline=Arm("empty")), "needs a model"),
        (lambda: tiny_study(higher_is_better=True), "upside down"),
        (
            lambda: bench_of(tiny_study(idea=Arm("b", grid={"y": [1]}))),
            "keys: activation, beta2, betas, clip, eps, lr, wd.$",
        ),
        (lambda: bench_of(tiny_study(idea=Arm("b", lambda data: mlp(), grid={"data": [1]}))), "key 'data'"),
        (lambda: train(mlp, (torch.ones(4, 3), torch.ones(4, 1)), mse, grid={"y": [1]}), "key 'y'"),
        (lambda: tiny_study(metric=mse), "higher_is_better"),
        (lambda: tiny_study(metric=mse, higher_is_better="no"), "must be True or False, not 'no'"),
        (lambda: tiny_study(limitations=["One task."]), "limitations must be text"),
        (lambda: tiny_study(model_name=18), "model_name must be text"),
        (lambda: tiny_study(signature=mse), "signature must be a Signature"),
        (lambda: Splits(*[(torch.ones(3), torch.ones(4))] * 3), r"rows: \[3, 4\]"),
        (lambda: Splits(*[(np.array([[1, 2], [3, np.nan]]),)] * 3), r"nan at index \[1, 1\]"),
    ],
)
def test_a_malformed_part_is_refused_where_it_is_built(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    "metric",
    [
        lambda model, x, y: (model(x).squeeze() - y).abs().mean(),
        lambda model, x, y: nn.functional.mse_loss(model(x).squeeze(), y),
        lambda model, x, y: (y[:, 0].long() == model(x).argmax(1, keepdim=True)).float().mean(),
    ],
)
def test_a_metric_that_broadcasts_is_refused(metric):
    with pytest.raises(InputError, match=r"test_study.py:\d+: a prediction of shape .* would broadcast"):
        bench_of(tiny_study(metric=metric, higher_is_better=False))


def test_numpy_numbers_can_be_saved_and_reported(tmp_path):
    study = tiny_study(
        eval_every=np.int64(3), grid={"lr": [np.float32(0.5)], "betas": [np.array([0.5, 0.9])]}
    )
    bench = bench_of(study, out=tmp_path)
    assert bench["idea"]["curve"]["steps"] == [3, 4]
    assert bench["idea"]["best_cfg"] == {"lr": 0.5, "betas": [0.5, 0.9]}


def test_setting_the_margin_of_a_loss_or_of_the_data_leaves_the_verdicts_alone():
    def changed(**parts):
        return configure(tiny_study(**parts), {"margin": "0.5"}).study

    of_loss = changed(idea=Arm("hinge", grid={"margin": [1.0, 2.0]}))
    assert (of_loss.margin, of_loss.ideas[0].grid) == (None, {"margin": (0.5,)})
    of_data = changed(track=Track("gap", lambda seed, margin=1.0: margin, mse))
    assert (of_data.margin, of_data.track.data(0)) == (None, 0.5)
    assert changed().margin == 0.5


def test_a_metric_over_all_pairs_of_rows_may_broadcast():
    def concordance(model, x, y):
        scores = model(x)
        return ((scores - scores[:, 0]).sign() == (y - y[:, 0]).sign()).float().mean()

    assert 0 < bench_of(tiny_study(metric=concordance, higher_is_better=True))["idea"]["mean"] <= 1


def test_type_checkers_see_every_public_name():
    nodes = ast.walk(ast.parse(Path(stagebench.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    seen = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert seen == stagebench._EXPORTS | {"__version__": "stagebench.version"}


@pytest.mark.parametrize("protocol", ["strict", "stage2"])
def test_a_metric_that_raises_on_an_exploded_model_ranks_its_config_last(protocol):
    def metric(model, x, y):
        out = model(x)
        return torch.nn.functional.binary_cross_entropy((out * out - out * out).sigmoid(), (y > 0).float())

    options = {"metric": metric, "higher_is_better": False, "epochs": 1, "batch_size": 10_000}
    bench = bench_of(tiny_study(grid={"lr": [0.01, 1e30]}, protocol=protocol, **options))
    assert bench["baseline"]["best_cfg"]["lr"] <= 0.01  # strict extends the grid at its edge
    assert [entry["mean"] for entry in bench["baseline"]["sweep"] if entry["cfg"]["lr"] == 1e30] == [None]
