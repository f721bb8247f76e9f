"""A CSV file through `track_from_file` and `compare`, against Polars' bare read of it."""

import subprocess
import sys
from functools import partial

import numpy as np
import polars as pl
import pytest

from stagebench import compare, track_from_file


def measurements(rng, rows, columns):
    return rng.normal(size=(rows, columns)).round(5)


def pixels(rng, rows, columns):
    return rng.integers(0, 256, (rows, columns)) * (rng.random((rows, columns)) < 0.2)


@pytest.mark.parametrize(
    ("name", "make", "rows", "columns"),
    [
        ("table of 90 MB", measurements, 550_000, 19),
        ("pixels of 90 MB", pixels, 48_000, 785),
        ("tall table of 90 MB", measurements, 4_000_000, 2),
        ("wide table of 90 MB", measurements, 540, 20_000),
    ],
)
def test_track_from_a_large_file(race, tmp_path, name, make, rows, columns):
    rows, columns = (rows, columns) if race.timed else (500, min(columns, 20))
    rng, path = np.random.default_rng(0), tmp_path / "large.csv"
    frame = pl.DataFrame(make(rng, rows, columns), [*(f"x{i}" for i in range(columns - 1)), "y"])
    frame.with_columns(kind=rng.choice(["red", "green", "blue"], rows)).write_csv(path)
    with path.open("a") as file:
        file.write("# a comment\n")
    x, y = track_from_file(path, "y", task="regression", ordered=True, standardize=False).data.train
    assert np.array_equal(np.hstack([x[:, :-3], y]), frame[: len(x)].to_numpy().astype(np.float32))
    seconds = race(
        {"ours": lambda: track_from_file(path, "y"), "polars": lambda: pl.read_csv(path, comment_prefix="#")},
        rounds=2,
        warm_up=False,
    )
    race.record(f"{name}: a track's time over Polars' read", seconds["ours"] / seconds["polars"])
    race.note(f"{name}: seconds for a track", seconds["ours"])


def test_compare_two_of_many_arms(race, tmp_path):
    arms, path = 30_000 if race.timed else 5, tmp_path / "runs.csv"
    seed, arm = np.divmod(np.arange(100 * arms), arms)
    frame = pl.DataFrame({"seed": seed, "arm": arm, "loss": np.random.default_rng(0).normal(size=len(seed))})
    frame.write_csv(path)

    def ours():
        assert compare.main([str(path), "--baseline", "0", "--idea", "1"]) == 0

    seconds = race({"ours": ours, "polars": lambda: pl.read_csv(path)}, rounds=2)
    race.record("table of 85 MB: compare's time over Polars' read", seconds["ours"] / seconds["polars"])
    race.note("table of 85 MB: seconds for compare", seconds["ours"])


def test_compare_at_its_limits(race, tmp_path):
    rng, most, too_many = np.random.default_rng(0), tmp_path / "most.csv", tmp_path / "too many.csv"
    for path, rows in ((most, 100_000 if race.timed else 8), (too_many, 1_000_000)):
        pl.DataFrame(rng.normal(size=(rows, 5)).round(12), ["baseline", *"abcd"]).write_csv(path)

    def command(path, status):
        done = subprocess.run(
            [sys.executable, "-m", "stagebench.compare", path, "--lower-is-better"], capture_output=True
        )
        assert done.returncode == status

    seconds = race({"most": partial(command, most, 0), "refused": partial(command, too_many, 2)}, rounds=1)
    race.note("compare: seconds for four ideas of 100,000 pairs", seconds["most"])
    race.note("compare: seconds to refuse a million rows", seconds["refused"])
