import datetime

import polars as pl
import pytest
import torch
import xlsxwriter

from stagebench import InputError, compare, track_from_file
from stagebench.tables.reader import read_table

HOMES = pl.DataFrame(
    {
        "area": [40.125 + i * i / 7 for i in range(20)],
        "side": ["north", "süd"] * 10,
        "floor": [1, 2, 3, 10] * 5,
        "y": [(i * 7 % 20 + 0.5) * 1e-12 for i in range(20)],
    }
).with_columns(pl.col("area", "y").round_sig_figs(14))
RUNS = pl.DataFrame({"seed": range(8), "baseline": HOMES["area"][:8], "idea": HOMES["area"][1:9]})


def workbook(path, hidden=(), **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
            sheet.hide() if name in hidden else sheet.activate()
    return path


def saved(frame, folder, kind):
    """The name has no ending: the contents tell the format."""
    if kind == "excel":
        return workbook(folder / kind, data=[[], ["Results"], [], frame.columns, *frame.rows()])
    getattr(frame, f"write_{kind}")(folder / kind)
    return folder / kind


@pytest.mark.parametrize("kind", ["parquet", "excel"])
def test_a_track_is_that_of_the_csv(tmp_path, kind):
    ours, theirs = (
        track_from_file(saved(HOMES, tmp_path, each), "y", categories="floor").data for each in (kind, "csv")
    )
    assert ours.info["features"] == theirs.info["features"]
    assert all(map(torch.equal, ours.train, theirs.train))
    assert ours.info["y_mean"] == pytest.approx(theirs.info["y_mean"], rel=1e-15, abs=0)


@pytest.mark.parametrize("kind", ["parquet", "excel"])
def test_a_comparison_is_that_of_the_csv(tmp_path, capsys, kind):
    ours, theirs = (
        (
            compare.main([str(saved(RUNS, tmp_path, each)), "--json", "--lower-is-better"]),
            *capsys.readouterr(),
        )
        for each in (kind, "csv")
    )
    assert ours == theirs and ours[0] == 0


@pytest.mark.parametrize(("kind", "row"), [("parquet", 3), ("excel", 7)])
def test_a_missing_value_is_named_by_its_row(tmp_path, kind, row):
    gap = HOMES.with_columns(HOMES["area"].clone().scatter(2, None))
    with pytest.raises(InputError, match=f"row {row}, column 'area': the value is missing"):
        track_from_file(saved(gap, tmp_path, kind), "y")


@pytest.mark.parametrize("kind", ["parquet", "excel"])
def test_dates_are_not_taken_for_numbers(tmp_path, kind):
    dated = HOMES.with_columns(day=pl.Series([datetime.date(2024, 1, 1 + i % 2) for i in range(20)]))
    with pytest.raises(InputError, match="'2024-01-01' is not a plain number"):
        track_from_file(saved(dated, tmp_path, kind), "y")


@pytest.mark.parametrize("kind", ["parquet", "excel"])
def test_a_damaged_or_empty_file_gets_a_message(tmp_path, kind):
    path = saved(HOMES, tmp_path, kind)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"cannot read .* as Parquet|no readable Excel workbook"):
        read_table(path)
    with pytest.raises(InputError, match="no rows"):
        read_table(saved(HOMES[:0], tmp_path, kind), ["y"])


def test_the_sheet_with_the_wanted_columns_is_read_and_named(tmp_path):
    sheets = {
        "old": [["x", "y"], [0, 0]],
        "about": [["Notes"], ["none"]],
        "data": [["x", "Y"], [1, 2]],
        "new": [],
    }
    table = read_table(workbook(tmp_path / "book.xlsx", hidden=["old"], **sheets), ["y"])
    assert table.numbers("x", "Y").tolist() == [[1], [2]]
    assert table.notes[0].endswith("read the sheet 'data', and left out 'about'")


@pytest.mark.parametrize("kind", ["parquet", "excel"])
def test_only_text_shows_the_decimal_mark_and_stored_numbers_keep_their_values(tmp_path, kind):
    def read(texts, **options):
        path = saved(pl.DataFrame({"x": [1.125, 0.5], "y": texts}), tmp_path, kind)
        return read_table(path, **options).numbers("x", "y").tolist()

    assert read(["1,250", "0,25"]) == [[1.125, 0.5], [1.25, 0.25]]
    assert read(["1,250", "3"], decimal=",") == [[1.125, 0.5], [1.25, 3]]
    with pytest.raises(InputError, match="decimal comma or a thousands comma"):
        read(["1,250", "3"])


def test_parquet_leaves_out_the_index_of_pandas_and_announces_lists(tmp_path):
    frame = RUNS.with_columns(__index_level_0__=pl.col("seed"), curve=pl.lit([1.0, 2.0]))
    table = read_table(saved(frame, tmp_path, "parquet"))
    assert list(table.columns) == RUNS.columns
    assert "'curve'" in table.notes[0]


def test_a_small_parquet_file_of_too_many_cells_is_refused(tmp_path):
    flags = pl.select(**{f"x{i}": pl.repeat(True, 1_000_000) for i in range(51)})
    with pytest.raises(InputError, match="51,000,000 cells"):
        read_table(saved(flags, tmp_path, "parquet"))


@pytest.mark.parametrize("kind", ["csv", "parquet", "json"])
def test_names_that_are_patterns_to_polars_are_only_names(tmp_path, kind):
    frame = pl.DataFrame({"*": [" a", "b"], "^x$": ["c\xa0d", "e"], "x": [1, 2]})
    assert read_table(saved(frame, tmp_path, kind)).cells.rows() == [("a", "c d", "1"), ("b", "e", "2")]


@pytest.mark.parametrize("kind", ["csv", "parquet", "json", "excel"])
@pytest.mark.parametrize("names", [("^a$", "*", "^.*$", "^($"), ("^($", "^a$", "*", "^.*$")])
def test_such_names_serve_every_role(tmp_path, capsys, kind, names):
    def renamed(frame):
        frame = frame.clone()
        frame.columns = names[: frame.width]
        return str(saved(frame, tmp_path, kind))

    def comparison(*arguments):
        assert compare.main([*arguments, "--json", "--lower-is-better"]) == 0
        return capsys.readouterr().out

    a, b, c, d = names
    expected = comparison(str(saved(RUNS, tmp_path, kind)))
    assert comparison(renamed(RUNS), "--seed-column", a, "--baseline", b) == expected
    long = RUNS.unpivot(index="seed").with_columns(lr=1)
    flags = ["--seed-column", a, "--arm-column", b, "--value", c, "--tune", d, "--select-on", c]
    assert comparison(renamed(long), *flags, "--where", f"{d}=1") == expected
    plain = track_from_file(saved(HOMES, tmp_path, kind), "y", categories="floor").data
    assert all(map(torch.equal, track_from_file(renamed(HOMES), d, categories=c).data.train, plain.train))
