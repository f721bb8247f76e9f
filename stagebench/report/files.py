"""Writes a study's three files, a suite's two, and the index of a results folder."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from .page import index_page, report_page, suite_page
from .prose import FILES
from .schema import AnySuite, Report
from .tested_arms import Arms


def write_report(report: Report, arms: Arms, folder: Path) -> None:
    """If this fails, as on a full disk, the earlier report is left whole."""
    texts = (_json(report.to_dict()), _json(report.bench_report.to_dict()), report_page(report, arms))
    _replace_report(folder, dict(zip(FILES, texts, strict=True)))


def write_suite(suite: AnySuite, folder: Path) -> None:
    _replace_report(folder, {"report.json": _json(suite.to_dict()), "report.html": suite_page(suite)})


def write_index(out_dir: Path) -> Path:
    """Lists every study and suite whose report lies in `out_dir`, those of earlier runs too."""
    reports, either = {}, TypeAdapter[Report | AnySuite](Report | AnySuite)
    for page in sorted(out_dir.glob("*/report.html")):
        try:
            reports[page.parent.name] = either.validate_json(page.with_suffix(".json").read_bytes())
        except (OSError, ValidationError):
            continue  # another program's folder
    replace_files(out_dir, {"index.html": index_page(reports)})
    return out_dir / "index.html"


def _json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def _replace_report(folder: Path, texts: Mapping[str, str]) -> None:
    for draft in folder.glob(".*report.*.tmp"):  # of a process that was killed while it wrote
        draft.unlink()
    replace_files(folder, texts)


def replace_files(folder: Path, texts: Mapping[str, str]) -> None:
    """No file is replaced until all are on the disk, and each is replaced in one step."""
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f".{name}.{os.getpid()}.tmp" for name in texts}
    try:
        for name, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(texts[name].encode(errors="backslashreplace"))
                file.flush()
                os.fsync(file.fileno())
        # The first file goes last: whoever sees it new can rely on the others.
        for name, draft in reversed(drafts.items()):
            os.replace(draft, folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
