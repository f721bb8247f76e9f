"""Sets aside the runs that did not finish. Trackers list them with the last value that they logged."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from stagebench.statistics.wording import counted
from stagebench.tables.located import Table, listed
from stagebench_kernels.errors import InputError

from . import names
from .column_roles import Layout
from .names import column, named
from .results import Condition, matching

_FINISHED = r"finished|completed?|done|success(ful)?|succeeded|ok|passed|terminated"  # the last is Ray's
_UNFINISHED = (
    r"crash(ed)?|fail(ed|ure)?|error(ed)?|killed|pruned|abort(ed)?|abandoned|cancell?ed|interrupted|stopped"
    r"|preempt(ed|ing)|time(d[ _]?)?out|oom|out[ _]of[ _]memory|incomplete|unfinished"
    r"|running|in[ _]progress|started|paused|pending|queued|scheduled|waiting"
)
_YES, _NO = r"true|yes|1(\.0)?", r"false|no|0(\.0)?"
# By a column's name, the cells that mark a finished run and an unfinished one.
_FLAGS = {
    names.FINISHED: (_YES, f"{_NO}|"),
    names.FAILED: (f"{_NO}|", _YES),
    names.EXIT_CODE: (r"0(\.0)?", r"-?[1-9].*|"),
    (r"lifecycle[ _-]stage",): ("active", "deleted"),
}


def finished_runs(table: Table, conditions: Sequence[Condition], given: Layout) -> tuple[Table, np.ndarray]:
    """The rows that `--where` keeps, and which of them are of finished runs.

    A condition on a column of states says which of them count as finished.
    """
    taken = {column(table, name) for name in given.used}
    marks = {
        name: pair for name in table.columns if name not in taken and (pair := _marks(name, table[name]))
    }
    on_states = [each for each in conditions if column(table, each.column) in marks]
    table = table.only(matching(table, [each for each in conditions if each not in on_states]))
    finished = matching(table, on_states)
    chosen = {column(table, each.column) for each in on_states if each.equal}
    picks_a_step = bool(named([*given.tune, *(each.column for each in conditions)], names.STEP))
    for name in (name for name in marks if name not in chosen):
        good, bad = (_is(table[name], pattern) for pattern in marks[name])
        # Ray Tune's `done` marks the last step of a run, and often none.
        if named([name], ["done"]) and (picks_a_step or not good.any()):
            continue
        _check_states(table, name, finished & good, finished & ~good & ~bad)
        if (left_out := finished & bad).any():
            states = listed(table[name].filter(left_out).unique(maintain_order=True))
            table.notes.append(
                f"left out as unfinished: {counted(int(left_out.sum()), 'row')} in which {name!r} is {states}"
            )
        finished &= good
    return table, finished


def _marks(name: str, cells: pl.Series) -> tuple[str, str] | None:
    """If the column says how each run ended. A `state` may be Ohio, but an odd `status` is asked about."""
    for patterns, pair in _FLAGS.items():
        if named([name], patterns) and _is(cells, "|".join(pair)).all() and (cells != "").any():
            return pair
    if named([name], names.STATE) and _is(cells, f"{_FINISHED}|{_UNFINISHED}").any():
        return _FINISHED, _UNFINISHED
    return (_FINISHED, _UNFINISHED) if named([name], ["status"]) and cells.n_unique() > 1 else None


def _is(cells: pl.Series, pattern: str) -> np.ndarray:
    """Python prints an enum as `TrialState.PRUNED`, and Slurm writes `CANCELLED by 1000`."""
    return cells.str.contains(rf"(?i)^([a-z]+\.)?({pattern})( by .*|:.*| \(.*|\+)?$").to_numpy()


def _check_states(table: Table, name: str, finished: np.ndarray, unknown: np.ndarray) -> None:
    advice = f"name each state that does count with --where '{name}=STATE'"
    if unknown.any():
        row = int(unknown.argmax())
        state = table[name][row][:60]
        raise InputError(f"{table.where(row, name)}: {state!r} may not count as finished; {advice}")
    if not finished.any():
        states = listed(table[name].unique(maintain_order=True))
        raise InputError(f"no run in {table.source} has finished: {name!r} is {states}. Or {advice}")
