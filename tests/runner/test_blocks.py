"""The luck of shared test rows is measured, for any metric and any kind of data."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

from stagebench import Arm, Splits, Study, Suite, Track, graph_track, text_track, track_from_arrays
from stagebench.runner import blocks
from tests.runner.test_verdicts import OneInput, bench_of, result_of
from tests.runner.tiny import mse, tiny_study

ARMS = Arm("x0", lambda: OneInput(0)), Arm("x1", lambda: OneInput(1))
SHORT = {"grid": {"lr": [0.3]}, "epochs": 6}


def table(number, rows=600, weight=1.0):
    x0, x1, noise = torch.randn(3, rows, 1, generator=torch.Generator().manual_seed(number))
    return torch.cat([x0, x1], 1), x0 + weight * x1 + noise


def splits_of(x, y, **keywords):
    return Splits(*zip(x.chunk(3), y.chunk(3), strict=True), **keywords)


def auc(model, x, y):
    return roc_auc_score(y[:, 0] > y.std(), model(x))  # some blocks of 15 rows have no positive


def f1(model, x, y):
    return f1_score(y[:, 0] > 0, model(x)[:, 0] > 0)


def correlation(model, x, y):
    return torch.cat([model(x), y], 1).T.corrcoef()[0, 1]


@pytest.mark.parametrize("metric", [auc, f1, correlation, lambda model, x, y: -mse(model, x, y)])
def test_the_rows_noise_is_the_spread_between_test_splits(metric):
    def comparison(weight):
        track = Track("t", splits_of(*table(0, 900, weight)), mse, metric=metric, higher_is_better=True)
        return bench_of(Study("s", track, *ARMS, **SHORT))["comparison"]

    def gap(number):
        x, y = table(number, 300)
        return float(metric(lambda x: x[:, 1:], x, y) - metric(lambda x: x[:, :1], x, y))

    null, spread = comparison(1), np.std([gap(number) for number in range(40)])
    assert spread / 2 < null["rows_se"] < 2 * spread and not null["system_worked"]
    assert comparison(3)["system_worked"]


@given(st.integers(2, 90), st.integers(0, 99), st.booleans())
def test_a_mean_over_rows_takes_one_pass_and_gives_what_leaving_each_block_out_would(rows, seed, grouped):
    random = np.random.default_rng(seed)
    values = torch.from_numpy(random.normal(3, 1, rows))
    groups = np.append(random.integers(30, size=rows - 1), 99) if grouped else None
    masks = blocks.Blocks(20).of(Splits(*[(values,)] * 3, test_groups=groups))
    assert (sum(masks) == 1).all() and 2 <= len(masks) <= 20
    assert not grouped or sum(len(set(groups[mask.numpy()])) for mask in masks) == len(set(groups))
    seen = []
    found = blocks.leave_outs(
        lambda m: seen.append(int(m.sum())) or float(values[m].mean()), masks, float(values.mean())
    )
    assert sum(seen) == rows and found == pytest.approx([float(values[~mask].mean()) for mask in masks])


def test_copies_of_a_subject_add_no_certainty():
    x, y = table(0, 120)
    parts = [(x.repeat(8, 1), y.repeat(8, 1)) for x, y in zip(x.chunk(3), y.chunk(3), strict=True)]

    def rows_se(data):
        return bench_of(Study("s", Track("t", data, mse), *ARMS, **SHORT))["comparison"]["rows_se"]

    grouped = rows_se(Splits(*parts, test_groups=torch.arange(40).repeat(8)))
    x, y = x[80:], y[80:]
    rows = (y - x[:, :1]).square() - (y - x[:, 1:]).square()
    assert (
        grouped == pytest.approx(float(rows.std()) / 40**0.5, rel=0.4)
        and rows_se(Splits(*parts)) < grouped / 2
    )


def rare_auc(model, x, y):
    return roc_auc_score(y[:, 0] > 2.5, model(x))


def test_one_group_or_one_block_that_the_metric_needs_gives_no_verdict():
    x, y = table(0, weight=3)
    only_first = y.clamp(max=2)
    only_first[400] = 3
    for data, metric in (
        (splits_of(x, y, test_groups=np.zeros(200, int)), f1),
        (splits_of(x, y.where(torch.arange(600)[:, None] < 400, only_first)), rare_auc),
    ):
        result = result_of(
            Study("s", Track("t", data, mse, metric=metric, higher_is_better=True), *ARMS, **SHORT)
        )
        assert result.verdict == "inconclusive" and "too few independent rows" in result.report["verdict"]


def test_a_metric_that_needs_the_whole_split_covers_the_seeds_alone_and_says_so():
    track = Track(
        "t", splits_of(*table(0)), mse, metric=lambda model, x, y: (model(x) - y).view(8, 25).std(1).max()
    )
    assert "covers the seeds alone" in result_of(Study("s", track, *ARMS, **SHORT)).report["verdict"]


def test_seeds_that_cut_one_table_anew_share_its_luck():
    x, y = table(2)

    def cut(seed):
        order = torch.randperm(600)
        scaled = (x - x[order[:200]].mean(0)) / x[order[:200]].std(0)
        return splits_of(scaled[order], y[order])

    bench = bench_of(Study("s", Track("t", cut, mse), *ARMS, **SHORT), seeds=32)
    rows = (y - x[:, :1]).square() - (y - x[:, 1:]).square()
    assert bench["comparison"]["rows_se"] == pytest.approx(float(rows.std()) / 600**0.5, rel=0.4)


def test_seeds_with_data_of_their_own_keep_the_exact_test():
    bench = bench_of(tiny_study(), seeds=6)
    assert (bench["protocol"]["noise"], bench["comparison"]["p_method"]) == ("seeds and their data", "exact")
    assert "leave_outs" not in bench["idea"] and bench["comparison"]["rows_se"] is None


def test_a_script_on_a_track_is_called_again_without_each_block():
    def fit(seed, data, column=0):
        x, y = data.train
        slope = (x[:, column] @ y[:, 0]) / len(y) + 0.01 * torch.randn(())
        errors = {
            s: (getattr(data, s)[0][:, column] * slope - getattr(data, s)[1][:, 0])
            for s in ("validation", "test")
        }
        return {split: error.square().mean() for split, error in errors.items()}

    track = Track("t", splits_of(*table(0)), mse)
    bench = bench_of(Study("s", track, Arm("x0", run=fit), Arm("x1", grid={"column": [1]})), seeds=6)
    c = bench["comparison"]
    assert [len(row) for row in bench["idea"]["leave_outs"]] == [10] * 4 + [0] * 2
    assert c["p_exact"] < 0.05 < c["p_value"] and 0.1 < c["rows_se"] < 0.5


def test_text_images_and_graphs_are_scored_in_blocks_in_a_suite(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "text.txt").write_text(" ".join(random.choice(["cat", "dog", "bird"], 1500)))
    labels = np.arange(300) % 3
    features = random.normal(size=(300, 4)) + np.eye(4)[labels]

    class Nodes(nn.Linear):
        def forward(self, x, edge_index):
            return super().forward(x)

    models = {
        text_track(tmp_path / "text.txt", 8): lambda data: nn.Embedding(data.outputs, data.outputs),
        track_from_arrays(features.reshape(-1, 1, 2, 2), labels): lambda: nn.Sequential(
            nn.Conv2d(1, 3, 2), nn.Flatten()
        ),
        graph_track({"x": features, "y": labels, "edge_index": np.array([[0], [1]])}): lambda: Nodes(4, 3),
    }
    studies = [
        Study(
            track.name,
            track,
            Arm("sgd", model, optimizer="sgd"),
            Arm("adam", optimizer="adam"),
            grid={"lr": [0.1]},
            steps=20,
        )
        for track, model in models.items()
    ]
    report = result_of(Suite("kinds", studies), seeds=3).report
    assert report["ideas"][0]["overall"]["p_method"] == "seeds-and-rows"
    for task in report["tasks"]:
        assert task["protocol"]["noise"] == "seeds and test rows"
        assert len(task["idea"]["leave_outs"][0]) >= 10 and task["idea"]["metrics"]["accuracy"]["mean"] > 0.4
