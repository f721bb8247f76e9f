"""What a name says of the quantity behind it: which metric, on which split, and which way is better."""

import re
import unicodedata
from collections.abc import Collection

# Patterns are for words in lower case, joined by `_`.
_HIGHER = (
    r"acc|accuracy|bacc|top\d+|auc|auroc|rocauc|au?pr(c|auc)?|m?iou|m?ap|dice|dsc|jaccard|f\d|f_?measure"
    r"|f_?score|f_?beta|recall|precision|sensitivity|specificity|tpr|true_positive_rate|mcc|kappa|r2|r_?squared"
    r"|explained_variance|c_?index|concordance(_index)?|pearson_?r?|spearman_?r?|corr|corrcoef|correlation"
    r"|(sacre)?bleu|rouge(_?l(sum)?)?|meteor|chrf|cider|bert_?score|em|exact(_match)?|n?_?dcg|mrr|hits?|pass"
    r"|psnr|ssim|nmi|ari|silhouette|(log_?)?likelihood|rewards?|rew|returns?|success|win_?rate|throughput"
)
_LOWER = (
    r"loss|err|errors?|r?msl?e|mae|s?mape|mase|nll|log_?loss|cross_?entropy|deviance|ppl|perplexity|bp[bcd]"
    r"|bits|[wcte]er|fpr|false_(positive|negative)_rate|fid|kid|lpips|ece|brier|crps|regret|hausdorff|latency"
)
_SPLIT = r"train|training|val|valid|validation|dev|eval|test|testing|holdout"
_COST = (
    r"time|wall|clock|wallclock|walltime|runtime|elapsed|duration|seconds|secs?|minutes|hours|memory|mem"
    r"|params|parameters|[gt]?flops"
)
_SPREAD = r"std|stdev|stddev|sd|se|sem|stderr|var|variance|ci"
_CONTRAST = r"diff|difference|delta|gap|gain|improvement|reduction|drop|change|ratio|minus|vs|p_?val(ue)?"
# Beside a metric, these make it another one: `kl_loss` is not `recon_loss`.
_KIND = (
    r"total|aux|reg|recon|reconstruction|kl|policy|value|actor|critic|generator|discriminator|gen|disc|cls|box"
    r"|b?ce|focal|huber|hinge|triplet|contrastive|l1|l2|clean|robust|ood|macro|micro|weighted|balanced"
    r"|best|final|last|min|max"
)
_FILLER = (
    r"mean|avg|average|median|score|value|result|metrics?|rate|coefficient|norm|epoch|step|percent|pct|db|ms"
    r"|[mg]i?b|[cg]pu|peak|num|fit|inference|neg|none|fmeasure|[a-z]"
)
_TRAILING = rf"{_SPLIT}|{_FILLER}|macro|micro|weighted|best|final|last|min|max|top\d+|ovr|ovo"

_WORD = re.compile(r"mIoU|IoU|mAP|[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*")
_METRIC = rf"(?:{_SPLIT})?(?:(?P<lower>{_LOWER})|{_HIGHER})\d*"
_LAST_METRIC = re.compile(rf"(?:^|_){_METRIC}(?:_(?:{_TRAILING}))*$")


def rises(name: str) -> bool | None:
    """Whether higher is better. None unless the name ends in a known metric that nothing turns round."""
    if ("↑" in name) != ("↓" in name):
        return "↑" in name
    # `time_to_accuracy` is a time, and `fpr_at_95_tpr` a rate of errors.
    head = re.split(r"_(?:to|until|at|per(?!_class)|in|on|of|for|after)(?:_|$)", _words(name))[0]
    if not (found := _LAST_METRIC.search(head)) or re.match(r"\W*[-−]|\W*1(00)?\s*[-−/]", name):
        return None
    before = head[: found.start()]
    if _find(rf"{_SPREAD}|{_CONTRAST}|standard|inv|inverse|attack", before):
        return None
    if not _find("neg|negative", before):
        return not found["lower"]
    if "likelihood" in head:
        return False
    # As in scikit-learn's `neg_log_loss`. A `neg_loss` or a `neg_recall` may be that of the negative class.
    return True if found["lower"] and not re.search("neg(ative)?_loss", head) else None


def quantity(name: str) -> frozenset[str]:
    """The words that say what was measured. `adam_val_loss` and `lion_val_loss` have the same."""
    words = _words(name)
    found = _find(rf"{_METRIC}|{_COST}", words)
    return splits(name) | found | _find(_KIND if found else "", words) | _find(f"(?:{_SPREAD})$", words)


def splits(name: str) -> frozenset[str]:
    return _find(_SPLIT, _words(name))


def only_quantities(names: Collection[str]) -> set[str]:
    """Those that name no arm, such as `val_loss`, or `idea_seconds` beside the arm `idea`."""
    words = {name: _words(name) for name in names}
    measured, filler = _whole(rf"{_METRIC}|{_SPLIT}|{_COST}|{_CONTRAST}"), _whole(_FILLER)
    rests = {name: measured.sub("", own) for name, own in words.items() if measured.search(own)}
    of_arms = {"", *(word for name in words.keys() - rests.keys() for word in words[name].split("_"))}
    found = {name for name, rest in rests.items() if of_arms.issuperset(filler.sub("", rest).split("_"))}
    found |= {name for name, own in words.items() if _find(f"(?:{_SPREAD})$", own)}
    return {name for name in found if words[name] != "test"}  # as in "control and test"


def is_generic(name: str, beside: str) -> bool:
    """Whether it has nothing but a split and the words of another name, as `val_foo` beside `test_foo`."""
    rest = _whole(rf"{_SPLIT}|mean|best|final|metrics?|value").sub("", _words(name))
    return set(rest.split("_")) <= {"", *_words(beside).split("_")}


def _words(name: str) -> str:
    text = unicodedata.normalize("NFKC", name).replace("@", " at ")
    text = re.sub(r"(?i)(mixed|half|full|single|double|low|high)[\W_]?precision", r"\1", text)  # no metric
    text = re.sub(r"(?i)(?<![a-z])(top|[rf])[-^_ ](?=\d)", r"\1", text)
    return "_".join(_WORD.findall(text)).lower()


def _whole(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^_])(?:{pattern})(?![^_])")


def _find(pattern: str, words: str) -> frozenset[str]:
    return frozenset(filter(None, (found[0] for found in _whole(pattern).finditer(words))))
