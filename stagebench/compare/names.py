"""What the name of a column of results says, as people and trackers spell it. Earlier patterns come first."""

import re
from collections.abc import Iterable, Sequence

from stagebench.tables.cells import folded
from stagebench.tables.located import Table, choose

_ID = r"([ _-]?(id|idx|index|no|number))?"
SEED = (rf"((random|rng|run|manual)[ _-]?)?seeds?{_ID}", r"(random|rng)[ _-]?state", r".*[ _-]seed")
REPEAT = (rf"(rep|repeat|repetition|replicate|replication){_ID}",)
RUN = (*REPEAT, rf"(run|trial){_ID}")
FOLD = (rf"((cv|k)[ _-]?)?fold{_ID}",)
ROW = (r"id", r"index")
_COUNTS = r"((time)?steps?|epochs?|iter|iterations?|episodes?|updates|tokens|frames)"
STEP = (rf"_?((global|train|training|total|env|num)[ _-]?)?{_COUNTS}([ _-]?(seen|total))?",)
_OTHER = (r"file|wall[ _-]?time|_?timestamp|_runtime|level_0|unnamed: [\d.]+",)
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
BASELINE = (r"baseline", r"base|control|reference", r"baseline[\W_].*|.*[\W_]baseline")

_SETTINGS_PREFIX = r"(h?params?|config|user_attrs)[._/:]"
_PREFIX = re.compile(rf"^(.*[/:]|.*\.(?=\D)|{_SETTINGS_PREFIX})(?=\w)", re.IGNORECASE)
_WORD = re.compile(r"mIoU|IoU|mAP|[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*")
_SCORE = re.compile(
    r"(test|val|train|eval)?(acc|accuracy|auc|auroc|auprc|m?iou|m?ap|dice|recall|precision|sensitivity|specificity"
    r"|bleu|rouge[l]?|meteor|chrf|ndcg|mrr|psnr|ssim|mcc|kappa|pearsonr?|spearmanr?|corr|correlation"
    r"|rewards?|returns?|success|em|exact)\d*|f1|r2|top\d"
)
_LOSS = re.compile(
    r"(test|val|train|eval)?(loss|err|error|r?mse|mae|mape|nll|ppl|perplexity|bpc|[wc]er|fid|ece|brier)\d*"
)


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
    bookkeeping = (*SEED, *RUN, *FOLD, *ROW, *STEP, *_OTHER, *SETTING)
    return not named([name], bookkeeping) and not re.match(_SETTINGS_PREFIX, name, re.IGNORECASE)


def is_metric(name: str) -> bool:
    return rises(name) is not None or bool(named([name], VALUE))


def column(table: Table, name: str) -> str:
    """The column that the user means: by its whole name, or by an end of it that no other has."""
    if folded(name) not in map(folded, table.columns):
        ends = [own for own in table.columns if re.search(rf"[./:]{re.escape(folded(name))}$", folded(own))]
        if len(ends) == 1:
            return ends[0]
    return choose(name, table.columns, f"{table.source} has no column")


def rises(name: str) -> bool | None:
    """Whether higher is better for a metric of this name. None where the name does not say."""
    words = [word.lower() for word in _WORD.findall(name)]
    if any(map(_LOSS.fullmatch, words)):
        return not {"neg", "negative"}.isdisjoint(words)
    return True if any(map(_SCORE.fullmatch, words)) else None
