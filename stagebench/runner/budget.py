"""Finds a budget where the study gives none: it doubles until that no longer helps any tuned arm."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stagebench.statistics import Rule
from stagebench.statistics.summary import Values, as_losses, mean_of

FEWEST_EPOCHS, FEWEST_STEPS = 4, 100
DOUBLINGS = 7  # at most
SEEDS = 4  # on which each budget's best config is judged
_FEWEST_AHEAD = 3  # doublings that an arm is granted, at its latest pace, to close a gap
_WIDE = 2  # the ratio of two losses that is then still to remain
_SPEEDING_UP = 1.5  # of one doubling's gain to the last one's; a steady descent has 2

Scores = Mapping[str, Values]  # by arm, the tuned config's validation values at one budget


class Found(NamedTuple):
    epochs: int
    tried: list[int]
    unlevelled: set[str]  # the arms whose comparison with the baseline a longer budget may change


def budgets(steps_per_epoch: int) -> list[int]:
    first = max(FEWEST_EPOCHS, math.ceil(FEWEST_STEPS / steps_per_epoch))
    return [first << doubling for doubling in range(DOUBLINGS + 1)]


def find(
    epochs: Sequence[int], scores_at: Callable[[int], Scores], baseline: str, rule: Rule, tests_last: bool
) -> Found:
    history = [scores_at(epochs[0])]
    for budget in epochs[1:]:
        history.append(scores_at(budget))
        if not (left := unlevelled(history, baseline, rule, len(epochs) - len(history))):
            break
    tried, margin = list(epochs[: len(history)]), _margin(history[-1][baseline], rule)
    # A run that is tested as it ends can be trained too long.
    overtrained = (
        tests_last and not left and min(_gains(history, arm, rule)[-1].mean() for arm in history[0]) < -margin
    )
    return Found(tried[-2 if overtrained else -1], tried, left)


def unlevelled(history: Sequence[Scores], reference: str, rule: Rule, ahead: int = 0) -> set[str]:
    """Takes the scores at two budgets or more, each twice the last. `ahead` more doublings are allowed."""
    margins = [_margin(scores[reference], rule) for scores in history[1:]]
    level = {arm: _has_levelled(_gains(history, arm, rule), margins) for arm in history[0]}
    return {
        arm
        for arm in level.keys() - {reference}
        if not (level[arm] and level[reference])
        and not _is_out_of_reach(
            [[scores[name] for scores in history] for name in (arm, reference)], rule, ahead
        )
    }


def _margin(values: Values, rule: Rule) -> float:
    return rule.margin * rule.yardstick(values, ()).size


def _gains(history: Sequence[Scores], arm: str, rule: Rule) -> np.ndarray:
    """[doublings, seeds]. A seed that diverged at either budget gained nothing."""
    losses = np.array([as_losses(scores[arm], rule.higher_is_better) for scores in history])
    with np.errstate(all="ignore"):
        return np.nan_to_num(losses[:-1] - losses[1:], nan=0, posinf=0, neginf=0)


def _has_levelled(gains: np.ndarray, margins: Sequence[float]) -> bool:
    """Once a doubling gains less than the margin and a standard error, only a clear gain undoes that.

    A small but clear gain does not count while it grows, since that is how a slow start looks.
    """
    level, earlier = False, 0.0
    for gain, margin in zip(gains, margins, strict=True):
        mean, error = gain.mean(), gain.std(ddof=1) / math.sqrt(len(gain))
        is_clear = mean > 2 * error
        is_starting = is_clear and mean > _SPEEDING_UP * earlier
        level = (level or not is_starting) if mean <= margin + error else (level and not is_clear)
        earlier = mean
    return bool(level)


def _is_out_of_reach(pair: Sequence[Sequence[Values]], rule: Rule, ahead: int) -> bool:
    """Whether the worse arm's loss, shrinking on at its latest rate, stays far above the other's of today.

    Where the data has no noise, a loss falls by more than the margin for ever.
    """
    losses = [[mean_of(values) for values in arm[-3:]] for arm in pair]
    if (
        rule.higher_is_better
        or len(losses[0]) < 3
        or any(loss is None or loss <= 0 for arm in losses for loss in arm)
    ):
        return False
    better, worse = sorted(np.log(np.array(losses, float)), key=lambda arm: arm[-1])
    earlier, latest = (-np.diff(worse)).clip(min=0)
    remaining = worse[-1] - max(ahead, _FEWEST_AHEAD) * latest - better[-1]
    return bool(latest <= _SPEEDING_UP * earlier and remaining > math.log(_WIDE))
