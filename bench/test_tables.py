"""A CSV file through `track_from_file` and `compare`, against Polars' bare read of it."""

import numpy as np
import polars as pl

from stagebench import compare, track_from_file


def test_track_from_a_large_file(race, tmp_path):
    rows, rng, path = 550_000 if race.timed else 500, np.random.default_rng(0), tmp_path / "large.csv"
    frame = pl.DataFrame(rng.normal(size=(rows, 19)).round(5), [*(f"x{i}" for i in range(18)), "y"])
    frame.with_columns(kind=rng.choice(["red", "green", "blue"], rows)).write_csv(path)
    x, y = track_from_file(path, "y", ordered=True, standardize=False).data.train
    assert np.array_equal(np.hstack([x[:, :18], y]), frame[: len(x)].to_numpy().astype(np.float32))
    seconds = race(
        {"ours": lambda: track_from_file(path, "y"), "polars": lambda: pl.read_csv(path)}, rounds=3
    )
    race.record("table of 90 MB: a track's time over Polars' read", seconds["ours"] / seconds["polars"])
    race.note("table of 90 MB: seconds for a track", seconds["ours"])


def test_compare_two_of_many_arms(race, tmp_path):
    arms, path = 30_000 if race.timed else 5, tmp_path / "runs.csv"
    seed, arm = np.divmod(np.arange(100 * arms), arms)
    frame = pl.DataFrame({"seed": seed, "arm": arm, "value": np.random.default_rng(0).normal(size=len(seed))})
    frame.write_csv(path)

    def ours():
        assert compare.main([str(path), "--baseline", "0", "--idea", "1"]) == 0

    seconds = race({"ours": ours, "polars": lambda: pl.read_csv(path)}, rounds=3)
    race.record("table of 85 MB: compare's time over Polars' read", seconds["ours"] / seconds["polars"])
    race.note("table of 85 MB: seconds for compare", seconds["ours"])
