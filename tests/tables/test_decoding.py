import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagebench.tables.decoding import as_text
from stagebench_kernels.errors import InputError

ENCODINGS = {
    "utf-8": "", "utf-16-le": "", "utf-16-be": "", "cp1252": "",
    "utf-8 marked": "\ufeff", "utf-16-le marked": "\ufeff", "utf-16-be marked": "\ufeff",
    "utf-32-le marked": "\ufeff", "utf-32-be marked": "\ufeff",
}  # fmt: skip
WORDS = ["x", "é", "ñ", "€", "±", "°C", "m²", "µs", "½", "São", "ÉÀ", "“a”", "1\xa0250", "\x1b[31mred\x1b[0m"]


def saved(text, encoding):
    return (ENCODINGS[encoding] + text).encode(encoding.split()[0])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_smallest_table_reads_in_every_encoding(encoding):
    for word in WORDS:
        assert as_text(saved(f"{word},y\r\n1,2", encoding), "f") == f"{word},y\n1,2"


@given(
    st.lists(st.lists(st.sampled_from([*WORDS, "1.5"]), min_size=2), min_size=2),
    st.sampled_from([*ENCODINGS]),
)
def test_any_mix_of_words_reads_in_every_encoding(rows, encoding):
    text = "\n".join(map(",".join, rows))
    assert as_text(saved(text, encoding), "f") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file_decides(encoding):
    text = "1.5,Oslo\n" * 100_000 + "2.5,Zürich\n"
    assert as_text(saved(text, encoding), "f") == text


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"%PDF-1.7\n\xe2\xe3", "application/pdf"),
        (b"\x1f\x8b\x08\x00\x00\x00", "gzip"),
        ("x,y\n1,2\n".encode("utf-16")[:-1], "not text"),
        (b"x,y\n\x81\x8d,2\n", "not text"),
    ],
)
def test_what_is_not_text_is_named(raw, message):
    with pytest.raises(InputError, match=message):
        as_text(raw, "f")


def test_only_tables_wait_for_polars():
    code = "import sys, stagebench.audit, stagebench.tracks.own, stagebench.tracks.text; "
    assert (
        subprocess.check_output([sys.executable, "-c", code + "print('polars' in sys.modules)"]) == b"False\n"
    )
