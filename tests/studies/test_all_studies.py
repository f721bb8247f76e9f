import ast
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import stagebench
from stagebench.studies import NAMES
from stagebench.training.recipe import call_with
from tests.studies.running import bench_report, configured

# 100 rows make a full batch and a short one.
SHORT = {"n_train": 100, "n_validation": 16, "n_test": 32, "epochs": 4, "lr": 0.003}
SMALL = {
    "gain_sparse": {"window": 8, "edges": 11},
    "response_bottleneck": {"window": 8},
    "partitioned_trunk": {"probe_epochs": 1, "smallest_gap": 0},  # or so short a probe finds one cluster
    "lyapunov_guard": {"window": 4, "iterations": 2},
    "joint_missingness": {"wd": 1e-4},
}
ENGINE_TOLERANCE = 3e-4  # relative; the largest gap seen is 2.2e-5


def per_seed_values(report):
    arms = [report["baseline"]["full"], report["idea"], *(report.get("controls") or [])]
    return [value for arm in arms for value in arm["per_seed"]]


@cache
def eager_values(name):
    return per_seed_values(
        bench_report(configured(name, **SHORT, **SMALL[name]), engine="eager", controls=True)
    )


@pytest.mark.parametrize("engine", ["vmap", "native"])
@pytest.mark.parametrize("name", NAMES)
def test_every_arm_and_control_agrees_with_the_eager_engine(name, engine):
    study = configured(name, **SHORT, **SMALL[name])
    report = bench_report(study, engine=engine, controls=True)
    assert set(report["runtime"]["engine"].values()) == {engine}
    assert len(set(eager_values(name))) == 2 * len(study.arms)  # no arm is another in disguise
    assert per_seed_values(report) == pytest.approx(eager_values(name), rel=ENGINE_TOLERANCE)


@pytest.mark.parametrize("name", NAMES)
def test_the_baseline_clearly_beats_a_constant_prediction(name):
    study = configured(name)
    data = study.track.data(0)
    (run,) = stagebench.train(
        lambda: call_with(study.baseline.model, {"data": data}),
        data.train,
        loss=study.track.loss,
        seeds=[0],
        grid={"lr": study.grid["lr"][:1]},
        epochs=4,
    )
    metric = study.track.metric or study.track.loss
    assert metric(run.model, *data.test) < 0.6 * study.track.constant(data)


@pytest.mark.parametrize("name", NAMES)
def test_a_study_survives_one_epoch_on_the_strict_protocol(name):
    study = configured(name, **SHORT | SMALL[name] | {"epochs": 1})
    report = bench_report(replace(study, protocol="strict"), seeds=1)
    assert report["idea"]["mean"] > 0
    assert report["mechanism_signature"]["observed"]


@pytest.mark.parametrize("name", NAMES)
def test_a_study_imports_the_public_interface_alone(name):
    source = Path(import_module(f"stagebench.studies.{name}").__file__).read_text()
    ours = {
        (node.module, alias.name)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("stagebench")
        for alias in node.names
    }
    assert {module for module, _ in ours} == {
        "stagebench",
        "stagebench.models",
        "stagebench.tracks.synthetic",
    }
    assert all(imported in import_module(module).__all__ for module, imported in ours)


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("response_bottleneck", {"backbone": "lstm"}, "choose from transformer_tiny, rnn_small"),
        ("response_bottleneck", {"bottleneck": 0}, "at least 1"),
        ("partitioned_trunk", {"clustering": "kmeans"}, "choose from mst, hdbscan"),
        ("partitioned_trunk", {"probe_epochs": 0}, "at least 1"),
        ("lyapunov_guard", {"iterations": 0}, "above 0"),
        ("lyapunov_guard", {"cycle": "1,fast"}, "factors of 0 or more"),
        ("gain_sparse", {"edges": 64}, "63 at most"),
    ],
)
def test_a_wrong_setting_is_named(name, setting, message):
    with pytest.raises(stagebench.InputError, match=message):
        bench_report(configured(name, **setting))
