import inspect
import multiprocessing
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from stagebench import InputError, track_from_arrays, track_from_file, track_from_function

RNG = np.random.default_rng(0)
X = RNG.normal(50, 9, (100, 3))
Y = X @ [1.0, -2.0, 0.5]
TABLE = "size,colour,code,price,kind\n" + "".join(
    f"{i / 4},{['red', 'green', 'blue'][i % 3]},{i % 2 * 7},{100.5 + 3 * i},{['flat', 'house'][i % 2]}\n"
    for i in range(50)
)


def splits(track):
    return track.data.train, track.data.validation, track.data.test


def from_text(tmp_path, text, *arguments, **options):
    path = tmp_path / "homes.csv"
    path.write_text(text, encoding="utf-8")
    return track_from_file(path, *arguments, **options)


def test_every_row_is_in_one_split_with_its_own_target():
    rows = np.arange(100.0)
    track = track_from_arrays(rows, rows + 0.5, standardize=False)
    x, y = (torch.cat(parts) for parts in zip(*splits(track), strict=True))
    assert [len(part[0]) for part in splits(track)] == [60, 20, 20]
    assert sorted(x[:, 0].tolist()) == rows.tolist() != x[:, 0].tolist()
    assert torch.equal(y, x + 0.5)
    ordered = track_from_arrays(rows, rows + 0.5, standardize=False, ordered=True, test=0.1)
    assert ordered.data.test[0][:, 0].tolist() == rows[90:].tolist()


def test_the_cut_is_the_same_every_time_and_for_tensors():
    torch.manual_seed(1)
    first = track_from_arrays(X, Y)
    torch.manual_seed(2)
    assert torch.equal(
        track_from_arrays(torch.tensor(X, requires_grad=True), Y.tolist()).data.test[0], first.data.test[0]
    )


def test_scaling_sees_the_training_split_alone():
    x, y = X.copy(), Y.copy()
    x[60:], y[60:] = 1e6, 1e6
    clean, poisoned = track_from_arrays(X, Y, ordered=True), track_from_arrays(x, y, ordered=True)
    for ours, theirs in zip(clean.data.train, poisoned.data.train, strict=True):
        assert torch.equal(ours, theirs)
        assert ours.mean(0).abs().max() < 1e-6
        assert (ours.std(0, correction=0) - 1).abs().max() < 1e-6


def test_large_offsets_constant_columns_images_and_tokens_survive():
    x = np.stack([1.7e9 + np.arange(100.0), np.full(100, 0.1)], axis=1)
    inputs = track_from_arrays(x, Y).data.train[0]
    assert len(inputs[:, 0].unique()) == 60
    assert inputs[:, 1].abs().max() < 1e-6
    images = track_from_arrays(RNG.integers(0, 255, (100, 3, 4, 5), dtype=np.uint8), Y).data
    assert (images.train[0].dtype, images.info["x_mean"].shape) == (torch.float32, (3, 1, 1))
    tokens = RNG.integers(0, 9, (100, 5))
    assert track_from_arrays(tokens, Y, ordered=True).data.train[0].tolist() == tokens[:60].tolist()


@pytest.mark.parametrize(
    ("y", "metric", "outputs"),
    [
        (Y, "MSE", 1),
        (X, "MSE", 3),
        (np.arange(100) + 18, "MSE", 1),
        (np.arange(100) % 4 + 1.0, "cross-entropy", 4),
        (np.arange(100)[:, None] % 25, "cross-entropy", 25),
        (Y.mean() < Y, "cross-entropy", 2),
        (np.array(["a", "b"] * 50, dtype=object), "cross-entropy", 2),
    ],
)
def test_the_targets_decide_the_task(y, metric, outputs):
    track = track_from_arrays(X, y)
    assert (track.metric_name, track.data.outputs) == (metric, outputs)
    assert track.loss(nn.Linear(3, outputs), *track.data.test).ndim == 0


def test_each_split_has_the_classes_shares():
    track = track_from_arrays(X, ["rare"] * 10 + ["common"] * 90, metric="accuracy")
    assert [int(y.sum()) for _, y in splits(track)] == [6, 2, 2]
    assert (track.data.info["labels"], track.higher_is_better) == (["common", "rare"], True)
    assert (
        track.constant(track.data)
        == track.metric(lambda x: torch.eye(2)[[0] * len(x)], *track.data.test)
        == 0.9
    )
    assert np.isnan(track.metric(lambda x: torch.full((len(x), 2), torch.nan), *track.data.test))


def test_the_constant_score_is_that_of_a_model_that_ignores_its_input():
    track = track_from_arrays(X, Y)
    assert track.constant(track.data) == pytest.approx(
        track.loss(lambda x: torch.zeros(len(x)), *track.data.test)
    )
    track = track_from_arrays(X, np.arange(100) % 4)
    assert track.constant(track.data) == pytest.approx(np.log(4))


def test_a_prediction_of_another_shape_is_refused():
    for y, model, message in (
        (X, nn.Linear(3, 1), r"\[20, 1\].*\[20, 3\]"),
        (np.arange(100) % 2, lambda x: x[:, 0], "per class"),
    ):
        track = track_from_arrays(X, y)
        with pytest.raises(InputError, match=message):
            track.loss(model, *track.data.test)


def test_a_function_gives_each_seed_its_data_and_keeps_its_settings():
    def waves(seed, rows=50):
        x = np.random.default_rng(seed).normal(size=(rows, 2))
        return x, np.sin(x[:, 0])

    track = track_from_function(waves, task="regression")
    assert (track.name, list(inspect.signature(track.data).parameters)) == ("waves", ["seed", "rows"])
    assert len(track.data(0, rows=200).test[0]) == 40
    assert not torch.equal(track.data(0).test[0], track.data(1).test[0])
    with pytest.raises(InputError, match=r"must return \(x, y\)"):
        track_from_function(lambda seed: X, task="regression").data(0)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, Y[:-1], {}, "x has 100 rows, but y has 99"),
        (np.where(np.arange(300).reshape(100, 3) == 22, np.nan, X), Y, {}, r"x\[7, 1\] is nan"),
        (X, ["a", None] * 50, {}, r"y\[1\] is None"),
        (X[:2], Y[:2], {}, "too few"),
        (X, Y, {"task": "ranking"}, "regression, classification"),
        (X, Y, {"task": "classification"}, "needs labels"),
        (X, Y, {"metric": "accuracy"}, "unknown metric"),
        (X, Y, {"test": 20}, "shares"),
        (X, [1] * 100, {}, "nothing to learn"),
    ],
)
def test_bad_arrays_are_named(x, y, options, message):
    with pytest.raises(InputError, match=message):
        track_from_arrays(x, y, **options)


@pytest.mark.parametrize(("field", "value"), [("higher_is_better", "False"), ("metric_name", 3)])
def test_a_tracks_direction_and_metric_name_are_checked(field, value):
    with pytest.raises(InputError, match=field):
        replace(track_from_arrays(X, Y), **{field: value})


def test_a_table_with_categories_and_labels(tmp_path):
    track = from_text(tmp_path, TABLE, "Kind", ignore="price", categories="code", ordered=True)
    assert (track.name, track.data.info["labels"]) == ("homes", ["flat", "house"])
    assert track.data.info["features"] == [
        "size",
        "colour=blue",
        "colour=green",
        "colour=red",
        "code=0",
        "code=7",
    ]
    x, y = track.data.train
    assert (x[1, 1:].tolist(), y[:3].tolist()) == ([0, 1, 0, 0, 1], [0, 1, 0])
    assert from_text(tmp_path, TABLE, ["price", "size"], features=["kind"]).data.train[1].shape == (30, 2)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_whole_numbers_in_a_file_are_measurements_and_keep_every_digit(tmp_path, suffix):
    x = RNG.integers(0, 256, (300, 3)) + np.array([0, -100, 2**24])
    frame = pl.DataFrame(x, ["a", "b", "c"]).with_columns(y=x[:, 0] % 2, zip=x[:, 0] % 3)
    (frame.write_csv if suffix == ".csv" else frame.write_parquet)(path := tmp_path / f"pixels{suffix}")
    for features in ("ab", "abc"):
        found = track_from_file(path, "y", features=list(features))
        expected = track_from_arrays(x[:, : len(features)].astype(float), x[:, 0] % 2)
        assert all(map(torch.equal, found.data.test, expected.data.test))
    coded = track_from_file(path, "y", features="zip", categories="ZIP")
    assert coded.data.info["features"] == ["zip=0", "zip=1", "zip=2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("labels", [["Größe", "é"], ["кот", "я"], ["一", "猫"]])
def test_class_names_of_any_script_survive_in_a_small_file(tmp_path, encoding, labels):
    path = tmp_path / "small.csv"
    path.write_text(f"x,{labels[1]}\n" + "".join(f"{i * i},{labels[i % 2]}\n" for i in range(5)), encoding)
    assert track_from_file(path, labels[1]).data.info["labels"] == labels


def test_a_spreadsheets_export_gives_the_clean_files_tensors(tmp_path):
    export = "\ufeffHomes sold;;;;\r\n\r\n" + TABLE.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    for ours, theirs in zip(
        *(from_text(tmp_path, text, "price").data.test for text in (TABLE, export)), strict=True
    ):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        (TABLE.replace("0.5,blue", ",blue"), "price", "row 4, column 'size': the value is missing"),
        (TABLE.replace("0.5,blue", "?,blue"), "price", "row 4, column 'size'"),
        (TABLE.replace("0.5,blue", "0.5,"), "price", "row 4, column 'colour': the value is missing"),
        (TABLE.replace("0.5,blue", "0.5,#N/A"), "price", "row 4, column 'colour'.*missing value"),
        (
            TABLE.replace("0.5,blue", "0.5,Red"),
            "price",
            "row 4, column 'colour': 'Red' is also spelled 'red'",
        ),
        (
            TABLE.replace(".5,flat", ".5 €,flat").replace(".5,house", ".5 €,house"),
            "price",
            "row 2, column 'price'",
        ),
        (TABLE.replace(",0,", ",2024-01-31,").replace(",7,", ",2024-02-29,"), "price", r"ignore=\['code'\]"),
        ("name,y\n" + "".join(f"user{i},{i}.5\n" for i in range(50)), "y", "look like names"),
        (TABLE, "cost", "no column 'cost'; choose from 'size'"),
        (TABLE, ["price", "kind"], "'kind' holds labels"),
    ],
)
def test_bad_tables_are_named(tmp_path, text, target, message):
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, text, target)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_reads_a_file_after_its_parent_has(tmp_path):
    path, expected = tmp_path / "homes.csv", from_text(tmp_path, TABLE, "price").data.train[0].tolist()

    def child():
        with pytest.raises(InputError, match="no column 'cost'"):
            track_from_file(path, "cost")
        assert track_from_file(path, "price").data.train[0].tolist() == expected

    worker = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    worker.start()
    worker.join(120)
    worker.kill()
    assert worker.exitcode == 0


def test_npz_files(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(
        path,
        x=X,
        y=Y,
        frames=RNG.normal(size=(100, 4, 2)),
        kind=["a", "b"] * 50,
        objects=np.array([{}] * 100),
    )
    assert torch.equal(
        track_from_file(path, "y", features="x").data.test[0], track_from_arrays(X, Y).data.test[0]
    )
    assert track_from_file(path, "kind", features="frames").data.train[0].shape == (60, 4, 2)
    assert track_from_file(path, "y", ignore=["objects"]).data.inputs == 3 + 8 + 2
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        track_from_file(path, "y")
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(InputError, match="cannot read"):
        track_from_file(path, "y")
