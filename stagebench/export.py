"""Writes a study's or a suite's results for a paper: a table, every run, every curve, or the figures."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from stagebench.command import Parser, command, print_note
from stagebench.exporting import event_files, markup, sheets
from stagebench.exporting.folder import REPORT, SavedRun, read_report, saved_runs, studies_in
from stagebench.exporting.panels import panels_of
from stagebench.exporting.results_table import results_table
from stagebench.report.prose import FILES
from stagebench.runner.saving.store import FILE_NAME, writing
from stagebench_kernels.errors import InputError

_FORMATS = ("latex", "markdown", "csv", "curves", "pdf", "svg", "tensorboard")
_BY_SUFFIX = {".md": "markdown", ".csv": "csv", ".pdf": "pdf", ".svg": "svg"}
_IN_THE_FOLDER = {"pdf": "figures.pdf", "tensorboard": "tensorboard"}


def _parser() -> Parser:
    parser = Parser("stagebench export", __doc__)
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, help="of a study or a suite, such as results/NAME")
    add("--format", choices=_FORMATS, help="by default what the name of --out suggests, or else latex")
    add(
        "--out", metavar="PATH", type=Path, help="by default stdout, FOLDER/figures.pdf or FOLDER/tensorboard"
    )
    return parser


@command
def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    folder, out = options.folder.expanduser(), options.out and options.out.expanduser()
    folder = folder.parent if folder.name in FILES else folder
    kind = options.format or _BY_SUFFIX.get(out.suffix.lower() if out else "", "latex")
    out = out or (folder / _IN_THE_FOLDER[kind] if kind in _IN_THE_FOLDER else None)
    if out and (out.resolve().name in FILES or out.resolve().name.startswith(FILE_NAME)):
        raise InputError(f"--out {out} would replace a study's report or its saved runs: choose another name")
    if out and kind == "tensorboard":
        runs = _runs(folder)
        with writing(out):
            event_files.write_events(runs, out)
    else:
        write = _writer(
            folder, kind
        )  # before the file is opened, so that bad input leaves an earlier one whole
        with _opened(out) as file:
            write(file)
    if out and not options.out:
        print_note(f"wrote {out}")
    return 0


def _writer(folder: Path, kind: str) -> Callable[[TextIO], object]:
    if kind in ("csv", "curves"):
        return partial(sheets.write_runs if kind == "csv" else sheets.write_curves, _runs(folder))
    report = read_report(folder)
    if kind in ("latex", "markdown"):
        table = results_table(report)
        text = markup.latex(table) if kind == "latex" else markup.markdown(table)
        return lambda file: file.write(text)
    from stagebench.exporting.drawing import drawn  # matplotlib takes a second to import

    content = drawn(panels_of(folder, report), kind)
    return lambda file: file.write(content.decode()) if kind == "svg" else file.buffer.write(content)


def _runs(folder: Path) -> list[SavedRun]:
    if (folder / FILE_NAME).exists() and not (folder / REPORT).exists():
        return saved_runs(folder, None)
    studies = studies_in(folder, read_report(folder))
    return [run for path, bench in studies for run in saved_runs(path, bench)]


@contextlib.contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        yield sys.stdout
        return
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file


if __name__ == "__main__":
    sys.exit(main())
