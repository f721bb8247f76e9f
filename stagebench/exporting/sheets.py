"""The saved runs and their curves as CSV, in which users' text is no formula to a spreadsheet."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, TextIO

from .folder import SavedRun
from .markup import one_line

# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[=+\-@＝＋－＠])')


def write_runs(runs: Sequence[SavedRun], file: TextIO) -> None:
    header, identity = _identity(runs)
    metrics, costs = (
        list(dict.fromkeys(key for run in runs for key in run.result.get(part, {})))
        for part in ("metrics", "costs")
    )
    names = ["split", "value", "diverged", "best_epoch", *(f"metrics.{name}" for name in metrics), *costs]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, [*header, *names, "engine", "source", "crash"]))
    for run in runs:
        result = run.result
        cells = [run.split, result["value"], result["value"] is None, result["best_epoch"]]
        cells += [*map(result.get("metrics", {}).get, metrics), *map(result["costs"].get, costs)]
        writer.writerow(
            [*identity(run), *map(_cell, [*cells, result["engine"], run.source, result.get("crash")])]
        )


def write_curves(runs: Sequence[SavedRun], file: TextIO) -> None:
    header, identity = _identity(runs)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, [*header, "curve", "epoch", "step", "value"]))
    for run in runs:
        result, own = run.result, identity(run)
        writer.writerows(
            [*own, "train", epoch, None, loss] for epoch, loss in enumerate(result["train_curve"], 1)
        )
        steps = chain(result.get("validation_steps", ()), repeat(None))
        points = zip(run.validation_epochs, steps, result["validation_curve"], strict=False)
        writer.writerows([*own, "validation", f"{epoch:.10g}", *point] for epoch, *point in points)


def _identity(runs: Sequence[SavedRun]) -> tuple[list[str], Callable[[SavedRun], list[Any]]]:
    """The columns that tell the runs apart, and a function that gives a run's cells in them."""
    keys = list(dict.fromkeys(key for run in runs for key in run.config))
    found = any(run.epochs for run in runs)

    def cells(run: SavedRun) -> list[Any]:
        # A setting of None must differ from one that the arm does not have.
        config = ["None" if (value := run.config.get(key, "")) is None else value for key in keys]
        return list(map(_cell, [run.task, run.arm, run.seed, *config, *[run.epochs] * found, run.compared]))

    return ["task", "arm", "seed", *(f"config.{key}" for key in keys), *["epochs"] * found, "compared"], cells


def _cell(value: Any) -> Any:
    if isinstance(value, bool | list):
        value = json.dumps(value, ensure_ascii=False)
    return _FORMULA.sub(r"\1'", one_line(value)) if isinstance(value, str) else value
