"""What the name of a column of results says, as people and trackers spell it. Earlier patterns come first."""

import re
from collections.abc import Iterable, Sequence

from stagebench.tables.cells import folded
from stagebench.tables.located import Table, choose

from .metrics import rises

_ID = r"([ _-]?(id|idx|index|no|number))?"
SEED = (rf"((random|rng|run|manual)[ _-]?)?seeds?{_ID}", r"(random|rng)[ _-]?state", r".*[ _-]seed")
REPEAT = (rf"(rep|repeat|repetition|replicate|replication){_ID}",)
RUN = (*REPEAT, rf"(key_)?(run|trial){_ID}")
FOLD = (rf"((cv|k|outer|test|val|key)[ _-]?)?folds?{_ID}", r"cv[ _-]?split")
RESAMPLE = (rf"(split|resample){_ID}",)  # where they are numbered
ROW = (r"id", r"index")
_COUNTS = r"((time)?steps?|epochs?|iter|iterations?|episodes?|updates|tokens|frames)"
STEP = (rf"_?((global|train|training|total|env|num)[ _-]?)?{_COUNTS}([ _-]?(seen|total))?",)
_OTHER = (
    r"file|wall[ _-]?time|_?timestamp|_runtime|level_0|unnamed: [\d.]+|number|(experiment|job|sweep)_id",
)
RATE = (r"lr|learning[ _-]?rate",)
SETTING = (*RATE, r"wd|weight[ _-]?decay|batch[ _-]?size")
TASK = (r"(task|data[ _-]?set|workload|benchmark|env|environment|game|problem)([ _-]?(id|name))?",)
ARM = (
    r"arms?",
    r"method|variant|condition|group|system|algorithm|algo|variable",
    r"(model|classifier|estimator|agent|optimi[sz]er)([ _-]?name)?",
    r"name|config",
)
RUN_NAME = (r"file|path|run|((run|dir|exp|experiment)[ _-]?)?name",)
VALUE = (r"values?", r"score|result|metric")
METRIC = (r"(metric|measure|scoring|scorer)([ _-]?name)?", r"tag|key|variable")
SPLIT = (r"split|phase|stage|subset|set|partition",)
STATE = (r"(.*[ _-])?(state|status)|outcome",)
FINISHED = (r"(is[ _-]?)?(done|finished|completed?)",)
FAILED = (r"(is[ _-]?)?(crashed|failed|killed)",)
EXIT_CODE = (r"(exit|return)[ _-]?(code|status)",)
BASELINE = (r"baseline", r"base|control|reference", r"baseline[\W_].*|.*[\W_]baseline")

_SETTINGS_PREFIX = r"(h?params?|config|user_attrs)[._/:]"
_PREFIX = re.compile(rf"^(.*[/:]|.*\.(?=\D)|{_SETTINGS_PREFIX})(?=\w)", re.IGNORECASE)


def leaf(name: str) -> str:
    """Without what trackers put before it, as in `params.seed`, `config/seed` and `param_seed`."""
    return _PREFIX.sub("", name)


def named(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Those that fit the first pattern that any fits. A name with a prefix yields to one without."""
    leaves = {name: leaf(name) for name in names}
    for pattern in patterns:
        if found := [name for name, own in leaves.items() if re.fullmatch(pattern, own, re.IGNORECASE)]:
            return [name for name in found if leaves[name] == name] or found
    return []


def is_result(name: str) -> bool:
    """Whether it can hold a measurement, rather than say which run a row is."""
    bookkeeping = (
        *SEED,
        *RUN,
        *FOLD,
        *RESAMPLE,
        *ROW,
        *STEP,
        *_OTHER,
        *SETTING,
        *FINISHED,
        *FAILED,
        *EXIT_CODE,
    )
    return not named([name], bookkeeping) and not re.match(_SETTINGS_PREFIX, name, re.IGNORECASE)


def is_metric(name: str) -> bool:
    return rises(name) is not None or bool(named([name], VALUE))


def column(table: Table, name: str) -> str:
    """The column that the user means: by its whole name, or by an end of it that no other has."""
    if folded(name) not in map(folded, table.columns):
        ending = re.compile(rf"(^{_SETTINGS_PREFIX}|[./:]){re.escape(folded(name))}$")
        # Optuna repeats each setting's name in its search space.
        ends = [own for own in table.columns if ending.search(folded(own)) and "system_attrs" not in own]
        if len(ends) == 1:
            return ends[0]
    return choose(name, table.columns, f"{table.source} has no column")
