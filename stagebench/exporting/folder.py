"""Reads a study's or a suite's folder, and changes nothing in it."""

import contextlib
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stagebench.command import print_note
from stagebench.options import FIRST_TUNING_SEED
from stagebench.report.schema import AnySuite, BenchReport, Idea, LadderReport, Report, SuiteReport
from stagebench.runner.saving.store import FILE_NAME, RUNS, Store
from stagebench.tables.json_text import read_json
from stagebench_kernels.errors import InputError

REPORT = "report.json"


@dataclass(frozen=True)
class SavedRun:
    """`result` has the fields of the runner's `Result`, less those that its version did not know."""

    task: str
    arm: str
    seed: int
    config: dict[str, Any]
    source: str | None
    epochs: int | None  # the budget that it tried, where the study's was found
    compared: bool  # whether the report's verdict rests on it
    result: dict[str, Any]

    @property
    def split(self) -> str:
        """On which its value was measured."""
        return "validation" if self.seed >= FIRST_TUNING_SEED else "test"

    @property
    def validation_epochs(self) -> list[float]:
        if steps := self.result.get("validation_steps"):
            return [step / (self.result.get("epoch_steps") or 1) for step in steps]
        return list(range(1, len(self.result["validation_curve"]) + 1))


def read_report(folder: Path) -> BenchReport | AnySuite:
    path = folder / REPORT
    if not path.is_file():
        raise InputError(_why_no_report(folder))
    document = read_json(path)[0]
    try:
        if "suite_version" in document:
            return (LadderReport if "widths" in document else SuiteReport).model_validate(document)
        return Report.model_validate(document).bench_report
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is no report that this stagebench reads: {field}: {first['msg']}") from None


def studies_in(folder: Path, report: BenchReport | AnySuite) -> list[tuple[Path, BenchReport]]:
    if isinstance(report, AnySuite):
        return [(folder / task.study, task) for task in report.tasks]
    return [(folder, report)]


def arms_of(bench: BenchReport) -> list[Idea]:
    """The baseline, the ideas and the controls."""
    baseline = Idea(**vars(bench.baseline), **vars(bench.baseline.full))
    return [baseline, *bench.ideas, *bench.controls]


def saved_runs(folder: Path, bench: BenchReport | None) -> list[SavedRun]:
    """By arm, config and seed. A study that has not finished has no report."""
    arms = {arm.name: arm for arm in arms_of(bench)} if bench else {}
    places = {seed: place for place, seed in enumerate(bench.protocol.seeds)} if bench else {}
    task, runs = bench.study if bench else folder.resolve().name, []
    for key, result in _stored(folder).items():
        seed, name, items, source, *budget = json.loads(key)
        arm, config, epochs = arms.get(name), dict(items), budget[0] if budget else None
        # The value tells the report's run from one of a later attempt that never finished.
        compared = (
            arm and seed in places and (arm.best_cfg, arm.per_seed[places[seed]]) == (config, result["value"])
        )
        runs.append(SavedRun(task, name, seed, config, source and source[0], epochs, bool(compared), result))
    if lacking := len(arms) * len(places) - len({(run.arm, run.seed) for run in runs if run.compared}):
        print_note(f"{lacking} of the runs that the report compares are not among the saved runs in {folder}")
    order = {name: place for place, name in enumerate(arms)}
    return sorted(
        runs,
        key=lambda run: (order.get(run.arm, len(order)), run.arm, run.epochs or 0, str(run.config), run.seed),
    )


def _stored(folder: Path) -> dict[str, Any]:
    """From a copy, since SQLite writes to a file that it opens, and locks it."""
    path = folder / FILE_NAME
    with tempfile.TemporaryDirectory() as scratch:
        try:
            shutil.copyfile(path, Path(scratch, FILE_NAME))
            with contextlib.suppress(FileNotFoundError):  # it has the last runs of a study that was killed
                shutil.copyfile(f"{path}-wal", Path(scratch, f"{FILE_NAME}-wal"))
            with contextlib.closing(Store(Path(scratch))) as store:
                runs = store.read(RUNS) if (count := store.count()) else {}
        except OSError as error:
            raise InputError(f"cannot read the saved runs in {path}: {error.strerror}") from None
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(folder))) from None
    if count > len(runs):
        print_note(f"{path} is damaged: {count - len(runs)} of its runs are left out")
    return runs


def _why_no_report(folder: Path) -> str:
    if not folder.is_dir():
        return f"{folder} is not a folder: give that of a study or a suite, such as results/NAME"
    if (folder / FILE_NAME).exists():
        return f"{folder} has no {REPORT} yet: finish the study with --resume, or export its csv or curves"
    inner = [str(path.parent) for path in sorted(folder.glob(f"*/{REPORT}"))[:20]]
    return f"{folder} has no {REPORT}" + (f"; choose from {', '.join(inner)}" if inner else "")
