import csv
import io
import unicodedata

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagebench.tables.cells import cleaned, parse_numbers
from stagebench.tables.delimited import split_lines
from stagebench.tables.reader import read_table
from stagebench_kernels.errors import InputError

CLEAN = "city,area,rooms\nSão Paulo,1250.5,3\nNew York,-84.25,2\nOslo,0.125,4\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)
VARIANTS = {
    "clean": CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.strip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n,,\n"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1250", "1.250"),
    "thousands spaces": EUROPEAN.replace("1250", "1\u202f250"),
    "thousands commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "quoted decimal commas": '"' + EUROPEAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "minus sign and exponent": CLEAN.replace("-84.25", "−8.425E+01"),
    "spaces around cells": CLEAN.replace(",", " , "),
    "aligned with spaces": 'city   area  rooms\n"São Paulo" 1250.5 3\n"New York"  -84.25 2\nOslo 0.125   4\n',
    "separator line": "sep=;\n" + EUROPEAN,
    "separator line beyond ASCII": "sep=§\n" + CLEAN.replace(",", "§"),
    "spaces around quoted cells": CLEAN.replace("New York", ' "New York" ').replace(",0.125", ', "0.125"'),
    "single quotes": "'" + CLEAN.strip().replace(",", "','").replace("\n", "'\n'") + "'",
    "single quotes and decimal commas": "'"
    + EUROPEAN.strip().replace(";", "', '").replace("\n", "'\n'")
    + "'",
    "single quotes, aligned": "city area rooms\n'São Paulo' 1250.5 3\n'New York' -84.25 2\nOslo 0.125 '4'",
    "thousands apostrophes": CLEAN.replace("1250", "1'250"),
    "line break in a cell": CLEAN.replace("New York", '"New\nYork"'),
    "colour codes": CLEAN.replace("Oslo", "\x1b[31mOslo\x1b[0m"),
    "title with one quotation mark": 'Flats with 50" screens\n' + CLEAN,
    "title that starts like a zlib stream": "x^2 by city\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "title": "Flats, for sale\n\n" + EUROPEAN,
    "padded title": "Flats,,\nExported,2024-01-31,\n" + CLEAN,
    "full title row": "Flats,March,final\n\n" + CLEAN,
    "group names": ",size,size\n" + CLEAN,
    "units": f"{HEADER}\n,(m²),\n{BODY}",
    "comments": f"# made by hand\n# {HEADER}\n# first batch\n{BODY}",
    "total": CLEAN + "Total,1166.375,9\n",
    "repeated header": CLEAN.replace("Oslo", HEADER + "\nOslo"),
    "row index": "," + CLEAN.strip().replace("\n", "\n7,"),
    "code fence": f"Here it is:\n```csv\n{CLEAN}```\nAnything else?",
    "markdown": "|" + f"{HEADER}\n---,---:,:-:\n{BODY}".replace(",", " | ").replace("\n", "|\n|"),
}


def table_of(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, **options)


@pytest.mark.parametrize("expected", [(), ["Area"]])
@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them_give_the_clean_table(tmp_path, variant, expected):
    table = table_of(tmp_path, VARIANTS[variant], expected=expected)
    assert list(table.columns) == ["city", "area", "rooms"]
    assert table.labels("city").to_list() == ["São Paulo", "New York", "Oslo"]
    assert table.numbers("area", "rooms").tolist() == [[1250.5, -84.25, 0.125], [3, 2, 4]]
    assert bool(table.notes) == (variant in ("units", "total"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("-84.25", ""), "row 5, column 'area': the value is missing"),
        (CLEAN.replace(",-84.25,2", ""), "row 3, column 'area': the value is missing"),
        (CLEAN.replace("1250.5", "n/a"), "row 2, column 'area': 'n/a' is not a finite number"),
        (CLEAN.replace("1250.5,3", "n/a,n/a"), "row 2, column 'area'"),
        (CLEAN.replace("0.125", "1e999"), "row 4, column 'area'"),
        (CLEAN.replace("0.125", '"0,125"'), "row 4, column 'area'.* decimal mark"),
        ("area;rooms\n1,250;3\n84;2\n", "row 2, column 'area'.*decimal comma or a thousands comma"),
        (
            CLEAN.replace("New York", "New York, NY"),
            "row 3: column 4 has a value, but no name in row 1.*quotation marks",
        ),
        (CLEAN.replace("New York", '"New York'), "row 3: a quotation mark is never closed"),
        (CLEAN.replace("São Paulo", '"São\nPaulo"').replace("0.125", "?"), "row 5, column 'area'"),
        (CLEAN.replace("-84.25,2", "-84.25,2,,,7"), "row 3: column 6 has a value"),
        (CLEAN.replace("rooms", "area"), "two columns are named 'area'"),
        (CLEAN.replace("rooms", ""), "column 3 has a value, but no name in row 1"),
        (BODY, "needs a header"),
        (HEADER, "no rows"),
        (",,\n", "no rows"),
        (" \n", "empty"),
        (b"PK\x03\x04", "Excel"),
        (bytes(range(256)), "not text"),
        (CLEAN.encode("cp1252"), r"not text in UTF-8 \(line 2\).*encoding"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        table_of(tmp_path, content).numbers("area")


def test_the_decimal_option_settles_an_ambiguous_file(tmp_path):
    content = "area;rooms\n1,250;3\n84;2\n"
    assert table_of(tmp_path, content, decimal=",").numbers("area").tolist() == [[1.25, 84]]
    assert table_of(tmp_path, content, decimal=".").numbers("area").tolist() == [[1250, 84]]


@pytest.mark.parametrize(
    "cell", ["", ".", "-", "e5", "1_000", "1,23,4", "0x10", "1 2", "inf", "2²", "1½", "12 kg"]
)
def test_what_only_looks_like_a_number_is_none(cell):
    assert parse_numbers(pl.Series([cell]), ".").item() is None


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("'a,b','3'", ("a,b", "3")),
        ("'it''s','O'Brien'", ("it's", "O'Brien")),
        ("'it\\'s','5\" nail'", ("it's", '5" nail')),
        ("'',''''", ("", "'")),
        ("'t Hooft,'b'", ("'t Hooft", "b")),
        ("'90s,O'Brien", ("'90s", "O'Brien")),
        ("5',dogs'", ("5'", "dogs'")),
        ("\"['a','b','c']\",\"'d'\"", ("['a','b','c']", "'d'")),
    ],
)
def test_single_quotes_enclose_a_cell_and_apostrophes_stay(tmp_path, row, cells):
    assert table_of(tmp_path, f"x,a,b\n1,{row}\n2,c,d\n").cells.row(0)[1:] == cells


NUMBERS = st.floats(allow_nan=False, allow_infinity=False)


@given(
    st.lists(st.tuples(NUMBERS, st.sampled_from(["a;b", "c,d", 'e"f', "g|h", "i j"]), NUMBERS), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("x", "label", "y"), *rows])
    table = table_of(tmp_path, text.getvalue())
    x, y = table.numbers("x", "y")
    assert list(zip(x, table.labels("label"), y, strict=True)) == rows


@given(st.lists(st.lists(st.text(' a",\n', max_size=5), min_size=2, max_size=2), min_size=1))
def test_loose_quoting_is_read_as_the_csv_module_reads_it(rows):
    text = "".join(",".join(row) + "\n" for row in rows)
    raw = list(csv.reader(io.StringIO(text + "end"), skipinitialspace=True))
    expected = [[" ".join(cell.split()) for cell in row] for row in raw]
    if raw[-1] != ["end"]:
        with pytest.raises(InputError, match="never closed"):
            split_lines("sep=,\n" + text, "f")
    else:
        found = cleaned(split_lines("sep=,\n" + text + "end", "f").read(below=1).cells).rows()
        padded = [row + [""] * (len(found[0]) - len(row)) for row in expected]
        assert list(map(list, filter(any, found))) == list(filter(any, padded))


def test_thousands_of_quoted_cells_keep_their_places(tmp_path):
    table = table_of(tmp_path, "x,label\n" + "".join(f'"{i}","a,""b"""\n' for i in range(2000)))
    assert table.cells.rows() == [(str(i), 'a,"b"') for i in range(2000)]


def outcome(path, **options):
    try:
        table = read_table(path, **options)
        parsed = [name for name, column in table.columns.items() if column.dtype != pl.String]
        values = [
            (table[name].to_numpy() if name in parsed else table.numbers(name)[0]).tolist()
            for name in table.columns
        ]
        return (values, table.rows.tolist(), table.notes), parsed
    except InputError as error:
        return str(error), None


@pytest.mark.parametrize(
    ("usual", "late_lines"),
    [
        ("3", ["1;2.5", "1;1.250", "1;1e3", "1;0x10", "1;1_0", "1;3000000000", "1; 5 ", "1;007", "1;true"]),
        ("2.5", ["1;", "1;nan", "1;-inf", "1;1e999", "1;12%", "1;1 250", "1;2,5", '1;"7"', "1;5.", "1;1f"]),
        ("2.5", ["", ";", "# a note", "7;y", "Total;3", "1", "1;2;3"]),
        ("2,5", ["1;1.250", "1.250;1"]),
        ("1.250", ["1;2,5", "1;2.5"]),
    ],
)
def test_parsed_columns_give_what_their_text_gives(tmp_path, usual, late_lines):
    """The late line lies beyond the rows from which the types are guessed."""
    path = tmp_path / "table.csv"
    for line in late_lines:
        path.write_text("7;y\n" + f"4;{usual}\n" * 26_000 + line + "\n")
        assert outcome(path, expected=["y"], may_parse=bool)[0] == outcome(path, expected=["y"])[0], line


def test_columns_of_plain_numbers_are_parsed_unless_their_text_is_wanted(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("Title\nzip,count,size,share\n" + "007,3,2.5,5%\n\n" * 300)
    assert outcome(path, may_parse=lambda name: name != "zip")[1] == ["count", "size"]


def test_remarks_among_the_rows_do_not_turn_columns_into_text(tmp_path):
    rows = "3,2.5\n" * 26_000
    (path := tmp_path / "table.csv").write_text(f"a,b\n(m),(s)\n# first\n{rows}# second\na,b\n---,---\n4,1\n")
    result, parsed = outcome(path, may_parse=bool)
    assert (result, parsed) == (outcome(path)[0], ["a", "b"]) and len(result[2]) == 1


def test_a_header_is_found_below_any_number_of_empty_rows(tmp_path):
    assert table_of(tmp_path, " ,,\n" * 20_000 + CLEAN).rows.tolist() == [20_002, 20_003, 20_004]


def test_a_long_title_does_not_widen_a_long_table():
    lines = split_lines("words, " * 1000 + "\nx,y\n" + "1,2\n" * 100_000, "f")
    assert lines.width < 100


@given(st.text(alphabet='ab1,;. "\n\t#[]{}:`-', max_size=40))
def test_any_text_gives_a_table_or_a_message(tmp_path, text):
    try:
        table = table_of(tmp_path, text, expected=["a"])
    except InputError as error:
        assert "table.csv" in str(error)
    else:
        assert len(table.cells) == len(table.rows)
