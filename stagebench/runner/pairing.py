"""Two arms' compared runs as a pair for the statistics, and the reasons for which it gives no verdict."""

from collections.abc import Sequence

from stagebench.runner.runs import Result, values_of
from stagebench.statistics import Pair, Rule, doubts, mean_of
from stagebench.statistics.comparison import paired_leave_outs
from stagebench.statistics.power import FEWEST_PAIRS
from stagebench.statistics.verdicts import Withheld
from stagebench_kernels.errors import InputError

_USE_THE_SEED = "let `run` draw from the seed that it is given"


def pair_of(
    reference: Sequence[Result], idea: Sequence[Result], rule: Rule, constant: float | None, levelled: bool
) -> Pair:
    """`constant` is the test metric of a constant prediction, where the track knows it."""
    values, both = (values_of(reference), values_of(idea)), [*reference, *idea]
    if rule.reference:
        return Pair(*values)
    reasons: dict[Withheld, bool] = {
        "learned_nothing": all(_learned_nothing(arm, rule, constant) for arm in (reference, idea)),
        "one_run": all(map(_is_one_run, (reference, idea))),
        "not_levelled": not levelled,
        "too_few_rows": any(None in result.leave_outs for result in both),
    }
    leave_outs = paired_leave_outs(*([result.leave_outs for result in arm] for arm in (reference, idea)))
    return Pair(*values, leave_outs, next((reason for reason, holds in reasons.items() if holds), None))


def check_scripts_vary(names: Sequence[str], reference: Sequence[Result], idea: Sequence[Result]) -> None:
    """One arm alone may well be deterministic, and a few seeds may agree by chance."""
    if len(idea) >= FEWEST_PAIRS and (doubt := doubts.one_run(values_of(reference), values_of(idea))):
        raise InputError(f"of {names[0]!r} and {names[1]!r}, {doubt}: {_USE_THE_SEED}")


def check_not_reseeded(arm: str, results: Sequence[Result]) -> None:
    """Takes the runs of one config."""
    fixed = {result.reseeded for result in results}
    if len(fixed) == 1 and None not in fixed and doubts.is_constant(values_of(results)):
        raise InputError(
            f"arm {arm!r} calls torch.manual_seed({results[0].reseeded}) and gives one value on every seed, "
            f"so its seeds are one run, which cannot tell an effect from luck: {_USE_THE_SEED}"
        )


def _is_one_run(results: Sequence[Result]) -> bool:
    """A score such as an accuracy can be the same on runs that differ, as their losses then show."""
    first_losses = [result.train_curve[0] if result.train_curve else 0.0 for result in results]
    return doubts.is_constant(values_of(results)) and doubts.is_constant(first_losses)


def _learned_nothing(results: Sequence[Result], rule: Rule, constant: float | None) -> bool:
    """No better than a constant prediction, or within the margin of its own score on shuffled targets."""
    values, sign = values_of(results), 1 if rule.higher_is_better else -1
    if (mean := mean_of(values)) is None:
        return False
    if constant is not None and sign * (mean - constant) <= 0:
        return True
    shuffled = [result.on_shuffled for result in results]
    # A metric that does not read the targets is the same on any order of them.
    if (chance := mean_of(shuffled)) is None or doubts.agree(values, shuffled):
        return False
    # Where lower is better, as for what was to be unlearned, a trained model may be far above chance.
    if not rule.higher_is_better and mean > 2 * abs(chance):
        return False
    return sign * (mean - chance) <= rule.margin * rule.yardstick(shuffled, ()).size
