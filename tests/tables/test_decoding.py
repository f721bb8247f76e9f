import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagebench.tables.decoding import as_text
from stagebench_kernels.errors import InputError

ENCODINGS = {
    "utf-8": "", "utf-16-le": "", "utf-16-be": "",
    "utf-8 marked": "\ufeff", "utf-16-le marked": "\ufeff", "utf-16-be marked": "\ufeff",
    "utf-32-le marked": "\ufeff", "utf-32-be marked": "\ufeff",
}  # fmt: skip
WORDS = ["x", "é", "ñ", "€", "±", "°C", "m²", "µs", "½", "São", "ÉÀ", "“a”", "1\xa0250", "\x1b[31mred\x1b[0m"]


def saved(text, encoding):
    return (ENCODINGS[encoding] + text).encode(encoding.split()[0])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_smallest_table_reads_in_every_encoding(encoding):
    for word in WORDS:
        assert as_text(saved(f"y,{word}\r\n1,2", encoding), "f") == f"y,{word}\n1,2"


@given(
    st.lists(st.lists(st.sampled_from([*WORDS, "1.5"]), min_size=2), min_size=2),
    st.sampled_from([*ENCODINGS]),
)
def test_any_mix_of_words_reads_in_every_encoding(rows, encoding):
    text = "a,b\n" + "\n".join(map(",".join, rows))
    assert as_text(saved(text, encoding), "f") == text


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Москва", "cp1251"), ("Москва", "koi8-r"), ("Zürich", "cp1252"), ("Łódź", "cp1250"), ("北京", "gbk")],
)
def test_an_older_encoding_is_refused_by_its_line(word, encoding):
    with pytest.raises(InputError, match=r"not text in UTF-8 \(line 100001\).*encoding.*save it as UTF-8"):
        as_text(("1.5,Oslo\n" * 100_000 + f"2.5,{word}\n").encode(encoding), "f")


@pytest.mark.parametrize(
    "raw",
    [
        b"%PDF-1.7\n\xe2\xe3",
        b"\x1f\x8b\x08\x00\x00\x00",
        "x,y\n1,2\n".encode("utf-16")[:-1],
        "кот,y\n1,2\n".encode("utf-16-le"),  # valid UTF-8, by chance
    ],
)
def test_what_is_not_text_is_refused(raw):
    with pytest.raises(InputError, match="not text"):
        as_text(raw, "f")


def test_only_tables_wait_for_polars():
    code = "import sys, stagebench.audit, stagebench.tracks.own, stagebench.tracks.text; "
    assert (
        subprocess.check_output([sys.executable, "-c", code + "print('polars' in sys.modules)"]) == b"False\n"
    )
