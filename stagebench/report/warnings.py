"""A report's warnings: one for each doubt, however many arms or tasks give cause for it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from stagebench.findings import doubts_of

from .schema import BenchReport, ReportWarning

_MOST_FACTS = 3  # of a warning; `audit` lists them all
# For several tasks at once. Each task's own report has the figures.
_IN_SHORT = {
    "collapsed": "an arm may have learned nothing",
    "diverged": "a compared run diverged",
    "grid_edge": "a best value is the smallest or largest tried, so a better one may lie beyond",
    "identical_arms": "two arms gave the same values",
    "still_improving": "training had not clearly levelled off, so a longer run may change the verdict",
    "underpowered": "the seeds are too few for any result to be significant",
    "unequal_cost": "an idea has more parameters or training FLOPs than the baseline",
    "unequal_grids": "the arms had unequal numbers of trials",
    "untuned": "an arm ran at one learning rate, so another may change the verdict",
    "wide_margin": "the margin exceeds the room left to improve",
}


def study_warnings(bench: BenchReport) -> list[ReportWarning]:
    return _merged((finding.code, finding.message) for finding in doubts_of(bench.to_dict()))


def suite_warnings(own: Iterable[tuple[str, str]], tasks: Sequence[BenchReport]) -> list[ReportWarning]:
    """`own` has the suite's codes and messages, which stand for its tasks' of the same code."""
    of_tasks: dict[str, dict[str, str]] = defaultdict(dict)
    for task in tasks:
        for warning in task.warnings:
            of_tasks[warning.code][task.study] = warning.message
    warnings = {warning.code: warning for warning in _merged(own)}
    for code, messages in of_tasks.items():
        [first, *others] = messages.values()
        message = f"on {', '.join(messages)}, {_IN_SHORT[code] if others else first}"
        warnings.setdefault(code, ReportWarning(code=code, message=message))
    return list(warnings.values())


def _merged(found: Iterable[tuple[str, str]]) -> list[ReportWarning]:
    by_code: dict[str, list[str]] = defaultdict(list)
    for code, message in dict.fromkeys(found):
        by_code[code].append(message)
    return [ReportWarning(code=code, message=_joined(messages)) for code, messages in by_code.items()]


def _joined(messages: Sequence[str]) -> str:
    """What follows from all the facts alike is said once."""
    facts, ending = list(messages), ""
    if len({message.partition(", so ")[2] for message in messages}) == 1:
        facts = [message.partition(", so ")[0] for message in messages]
        ending = messages[0].removeprefix(facts[0])
    more = [f"and {len(facts) - _MOST_FACTS} more like these"] * (len(facts) > _MOST_FACTS)
    return "; ".join(facts[:_MOST_FACTS] + more) + ending
