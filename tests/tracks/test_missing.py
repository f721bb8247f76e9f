import re
from functools import partial

import numpy as np
import polars as pl
import pytest
import torch

from stagebench import InputError, track_from_arrays, track_from_file

RAW = {"ordered": True, "standardize": False}
NAMES = ["size", "pet", "rent"]
# The first 12 rows train. The held-out ones have larger sizes and mostly cats.
ROWS = [[i * i, "dog" if i < 8 else "cat", 100.5 + i] for i in range(20)]


def saved(tmp_path, changes=(), header=True):
    rows = [list(row) for row in ROWS]
    for row, name, cell in changes:
        rows[row][NAMES.index(name)] = cell
    path = tmp_path / "flats.csv"
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [NAMES] * header + rows))
    return path


def whole(track):
    splits = track.data.train, track.data.validation, track.data.test
    return [torch.cat(parts).tolist() for parts in zip(*splits, strict=True)]


GAPS = [(3, "size", ""), (15, "size", "NA"), (15, "pet", "?"), (19, "pet", ""), (17, "size", "-")]


def test_the_refusal_counts_by_column_and_names_the_remedy(tmp_path):
    counts = r"4 of 20 rows \(3 in 'size', 2 in 'pet'\)"
    with pytest.raises(InputError, match=rf"""row 5, column 'size'.*{counts}.*"drop".*"impute\""""):
        track_from_file(saved(tmp_path, GAPS), "rent")


@pytest.mark.parametrize("target", ["rent", "pet"])
@pytest.mark.parametrize("marker", ["NA", "N/A", "nan", "NULL", "<NA>", "#N/A", "?"])
def test_a_marker_among_text_is_missing_and_no_third_class(tmp_path, marker, target):
    path = saved(tmp_path, [(2, "pet", marker)])
    with pytest.raises(InputError, match=r"row 4, column 'pet'.*marks a missing value.*categories="):
        track_from_file(path, target)
    data = track_from_file(path, target, missing="drop").data
    assert (data.inputs, data.outputs) == ((3, 1) if target == "rent" else (2, 2))
    assert track_from_file(path, "rent", categories="pet").data.inputs == 4


@pytest.mark.parametrize("word", ["Na", "None", "-"])
def test_words_that_can_be_categories_stay_so(tmp_path, word):
    assert f"pet={word}" in track_from_file(saved(tmp_path, [(2, "pet", word)]), "rent").data.info["features"]


def test_dropping_gives_the_track_of_the_file_without_those_rows(tmp_path, capsys):
    path = saved(tmp_path, [*GAPS, (3, "pet", "owl")])
    dropped = track_from_file(path, "rent", missing="drop")
    assert "left out for missing values: 4 of 20 rows" in capsys.readouterr().err
    lines = path.read_text().splitlines()
    path.write_text("\n".join(line for i, line in enumerate(lines, -1) if i not in (3, 15, 17, 19)))
    assert whole(dropped) == whole(track_from_file(path, "rent"))


def test_imputing_is_fitted_on_the_training_split(tmp_path, capsys):
    track = track_from_file(saved(tmp_path, GAPS), "rent", missing="impute", **RAW)
    x, _ = whole(track)
    assert (x[3], x[15], x[17], x[19]) == ([36, 0, 1], [36, 0, 1], [36, 1, 0], [361, 0, 1])
    assert track.data.info["imputed"] == {"size": 36, "pet": "dog"}
    assert "filled in from the training split in 4 of 20 rows" in capsys.readouterr().err


def test_imputing_follows_the_shuffled_split(tmp_path):
    track = track_from_file(saved(tmp_path, [(3, "size", "")]), "pet", missing="impute", standardize=False)
    x = track.data.train[0]
    assert track.data.info["imputed"] == {"size": np.median(x[x[:, 1] != 103.5, 0])}


def test_a_target_is_never_imputed(tmp_path):
    path = saved(tmp_path, [(0, "rent", "NA"), (1, "size", "")])
    assert whole(track_from_file(path, "rent", missing="impute", **RAW))[1] == [row[2:] for row in ROWS[1:]]


def test_a_column_of_numbers_stays_one_however_many_are_missing(tmp_path):
    path = saved(tmp_path, [(row, "size", "NA") for row in range(3, 20)])
    track = track_from_file(path, "rent", missing="impute", **RAW)
    assert (track.data.info["features"][0], track.data.info["imputed"]) == ("size", {"size": 1})


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ([(row, "size", "") for row in range(20)], {"missing": "drop"}, r"ignore=\['size'\]"),
        ([(row, "size", "") for row in range(12)], {"missing": "impute"}, "'size' has no value in the train"),
        ([(row, "pet", "") for row in range(12)], {"missing": "impute"}, "'pet' has no value in the train"),
        ([(row, NAMES[row % 2], "") for row in range(20)], {"missing": "drop"}, "no row left"),
        ([(1, "size", ""), (2, "size", "4O")], {"missing": "drop"}, "row 4, column 'size': '4O' is not"),
        ([(2, "size", "inf")], {"missing": "impute"}, "'inf' is not a finite number"),
        ([], {"missing": "mean"}, "'error', 'drop', 'impute'"),
        ([], {"columns": NAMES[1:]}, "2 names, but .* has 3 columns"),
        ([], {"columns": [*NAMES, "age"]}, "4 names, but .* has 3 columns"),
        ([], {"columns": ["a", "a", "rent"]}, "columns=: two columns are named 'a'"),
        ([], {"columns": ["a", "b", "rent"]}, "row 1.*if this row holds units or more names, delete it"),
    ],
)
def test_what_cannot_be_mended_is_named(tmp_path, changes, options, message):
    with pytest.raises(InputError, match=message):
        track_from_file(saved(tmp_path, changes), "rent", **options, **RAW)


def test_parquet_and_npz_have_the_same_remedies(tmp_path):
    frame = pl.read_csv(saved(tmp_path, [(3, "size", ""), (4, "rent", "")])).drop("pet")
    frame.write_parquet(tmp_path / "flats.parquet")
    np.savez(tmp_path / "flats.npz", **{column.name: column.to_numpy() for column in frame})
    for path in (tmp_path / "flats.parquet", tmp_path / "flats.npz"):
        for missing in ("drop", "impute"):
            expected = track_from_file(tmp_path / "flats.csv", "rent", ignore="pet", missing=missing)
            assert whole(track_from_file(path, "rent", missing=missing)) == whole(expected)
        with pytest.raises(InputError, match="2 of 20 rows"):
            track_from_file(path, "rent")
        with pytest.raises(InputError, match="leave out columns="):
            track_from_file(path, "rent", columns=["size", "rent"])


def test_an_array_of_frames_is_imputed_entry_by_entry(tmp_path):
    frames = np.asfortranarray(np.arange(80.0).reshape(20, 2, 2))
    frames[19, 1, 0] = np.nan
    np.savez(tmp_path / "frames.npz", x=frames, y=np.arange(20) + 0.5)
    track = track_from_file(tmp_path / "frames.npz", "y", missing="impute", **RAW)
    assert track.data.test[0][-1].tolist() == [[76, 77], [24, 79]]


def test_a_file_without_a_header_gets_its_names_from_columns(tmp_path):
    expected = whole(track_from_file(saved(tmp_path), "rent"))
    assert whole(track_from_file(saved(tmp_path), "rent", columns=NAMES)) == expected
    assert whole(track_from_file(saved(tmp_path, header=False), "rent", columns=NAMES)) == expected
    with pytest.raises(InputError, match=r"needs a header.*columns="):
        track_from_file(tmp_path / "flats.csv", "rent")


@pytest.mark.parametrize("header", ["", "size  rent\tpet\n", "size rent pet\n"])
@pytest.mark.parametrize(
    "line", ['{0:<6}   {2:<8}  \t"a {1}"\n', ' {0}.0 {2}\t"{1}, tame"\n', '{0}  {2}  "{1}, tame"\n']
)
def test_columns_parted_by_spaces_and_a_tab(tmp_path, header, line):
    path = tmp_path / "flats.data"
    path.write_text(header + "".join(line.format(*row) for row in ROWS))
    track = track_from_file(path, "rent", columns=None if header else ["size", "rent", "pet"])
    assert whole(track) == whole(track_from_file(saved(tmp_path), "rent"))


@pytest.mark.parametrize(
    ("y", "said"),
    [
        (np.arange(208) % 52 + 1, '52 different whole numbers, and classification is guessed.*"regression"'),
        (
            np.arange(208) % 52 + 18.0,
            '52 different whole numbers, and regression is guessed.*"classification"',
        ),
        (np.arange(208) % 2, "^$"),
        (np.arange(208) / 2, "^$"),
    ],
)
def test_a_task_that_is_guessed_from_whole_numbers_is_announced(tmp_path, capsys, y, said):
    x = np.sin(np.arange(208))
    pl.DataFrame({"x": x, "age": y}).write_csv(path := tmp_path / "ages.csv")
    for make in (partial(track_from_file, path, "age"), partial(track_from_arrays, x, y)):
        make()
        assert re.search(said, capsys.readouterr().err)
        make(task="regression")
        assert capsys.readouterr().err == ""
