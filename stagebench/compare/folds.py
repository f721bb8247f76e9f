"""Into how many folds the data were cut, which says how far the runs' training rows overlap."""

from collections.abc import Sequence

import polars as pl

from stagebench.tables.located import Table
from stagebench_kernels.errors import InputError

from . import names
from .column_roles import Layout
from .keys import on_task, task_keys
from .pairing import Pairing

_USUAL_FOLDS = 10  # more, and none twice, are likelier to be several rounds counted through


def count_folds(tables: Sequence[Table], layout: Layout) -> dict[str, int]:
    """By task, in the rows of finished runs and of the others. caret's `Fold01.Rep2` is fold 1."""
    if layout.fold is None:
        return {}
    rows = pl.concat(
        pl.DataFrame({"task": task_keys(each, layout), "fold": each[layout.fold]}) for each in tables
    )
    fold = pl.coalesce(
        pl.col("fold").str.extract(r"(?i)^(?:fold[\W_]?)?0*([0-9]+)(?:\.0|\W?rep.*)?$"), "fold"
    )
    return dict(rows.filter(pl.col("fold") != "").group_by("task").agg(fold.n_unique()).iter_rows())


def folds_of(
    pairing: Pairing, counts: dict[str, int], layout: Layout, given: float | None
) -> dict[str, float]:
    """Each task's k. Empty unless the pairs are folds."""
    if given is not None:
        return dict.fromkeys(pairing.tasks, given)
    if layout.fold is None:
        return {}
    for task, pairs in pairing.tasks.items():
        is_counted_through = counts[task] > _USUAL_FOLDS and counts[task] >= len(pairs.seeds)
        # A numbered `split` may be a random one, of any size.
        is_resample = names.named([layout.fold], names.RESAMPLE) and "fold" not in pairs.seeds[0].lower()
        if is_counted_through or is_resample or counts[task] == 1:
            raise InputError(
                f"{on_task(task)}the splits in {layout.fold!r} share their training rows, and it is unclear "
                f"how far: give --folds K if each tests on one row in K, as K-fold cross-validation does, "
                f"repeated or not"
            )
    return {task: counts[task] for task in pairing.tasks}
