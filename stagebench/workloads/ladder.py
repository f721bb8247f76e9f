"""`ladder`: one idea, on a language model at several widths that sees each token once."""

import functools
import math
import numbers
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from stagebench.grids import Range
from stagebench.models import Gpt
from stagebench.study import Arm, Study, Suite
from stagebench.tracks.language import language_track
from stagebench.tracks.text import text_track
from stagebench.tracks.track import Splits, Track
from stagebench.workloads.recipe import ADAMW, checked_ideas, listed, names, weight_decays, with_own_rates
from stagebench.workloads.sizing import COSTS, cost_of, matching_width
from stagebench_kernels.errors import InputError

WIDTHS = (16, 24, 32)
TOKENS_A_PARAMETER, TOKENS_A_STEP = 20, 512
_FRESH_BUDGETS = 4  # the baseline may train so many times as long, to catch up with an idea
_FIRST_TRIALS, _LATER_TRIALS = 24, 7  # a wider rung starts from the last one's best
_RATES = Range(0.003, 0.1)
_BETA2 = (0.95, 0.99)  # few, since on a GPU each value has a stack of its own
_MARGIN = 0.01  # of the loss: about what a tenth more compute gains
_VALIDATIONS = 4
_VALIDATION_TOKENS, _TEST_TOKENS, _FEWEST_HELD_OUT = 1 << 14, 1 << 15, 40  # the last in windows


def ladder(
    name: str,
    idea: Arm | Sequence[Arm],
    baseline: Arm | None = None,
    widths: Sequence[int] | None = None,
    text: str | os.PathLike[str] | None = None,
    context: int = 64,
    match: str | None = None,
) -> Suite:
    """How much compute does `idea`, one arm or a list of them, save a small language model, by width?

    An arm's model may name `data` and `width`, and maps [n, context] tokens to [n, context, data.outputs].
    baseline: what it leaves out is a `stagebench.models.Gpt`, under AdamW with warm-up and decay to zero.
    widths: by default 16, 24 and 32. Each trains on about 20 tokens for each parameter of the baseline.
    text: the path of a text file. The default is the language of `language_track`.
    match: "parameters" or "flops" gives each idea the width at which it has as many as the baseline.
    """
    ideas, sizes = checked_ideas(ADAMW if baseline is None else baseline, idea), _checked_widths(widths)
    for arm in (baseline or ADAMW, *ideas):
        if arm.run or arm.epochs:
            reason = "`run`, whose FLOPs cannot be counted" if arm.run else "epochs, but sees each token once"
            raise InputError(
                f"arm {arm.name!r} has {reason}: on a ladder, give it a model, and `steps` if need be"
            )
    if match not in (None, *COSTS):
        raise InputError(f"match is {' or '.join(map(repr, COSTS))}, not {match!r}")
    # The default's size does not matter yet: only its alphabet does.
    track = language_track(context, windows=1) if text is None else text_track(text, context)
    setup = _Setup(baseline or ADAMW, ideas, track, text, match, needs_width=len(sizes) > 1 or bool(match))
    steps = [setup.steps_at(width) for width in sizes]
    trials = [_FIRST_TRIALS] + [_LATER_TRIALS] * (len(sizes) - 1)
    return Suite(name, list(map(setup.study, sizes, steps, trials)))


@dataclass(frozen=True)
class _Setup:
    """What the rungs have in common. The arms are as the user gave them."""

    baseline: Arm
    ideas: Sequence[Arm]
    track: Track
    text: str | os.PathLike[str] | None
    match: str | None
    needs_width: bool

    @property
    def data(self) -> Splits:
        assert isinstance(self.track.data, Splits)
        return self.track.data

    @property
    def batch_size(self) -> int:
        return _batch_size(self.baseline) or max(TOKENS_A_STEP // self.data.inputs, 1)

    def steps_at(self, width: int) -> int:
        parameters = self._cost(self.baseline, width, "parameters")
        steps = math.ceil(TOKENS_A_PARAMETER * parameters / (self.batch_size * self.data.inputs))
        steps = round(float(f"{steps:.2g}"))  # so that models of about one size get one budget
        needed, windows = steps * self.batch_size, len(self.data.train[0])
        if self.text is not None and needed > windows:
            raise InputError(
                f"{self.text} is too short for width {width}: its {parameters:,} parameters take "
                f"{needed * self.data.inputs:,} characters to train on, each seen once, and the text's "
                f"training part has {windows * self.data.inputs:,}. Give a longer text, or smaller widths"
            )
        return steps

    def study(self, width: int, steps: int, trials: int) -> Study:
        resized: list[str] = []

        @functools.cache  # an arm that is also another's source must stay one object
        def placed(arm: Arm) -> Arm:
            own_width, size = width, _batch_size(arm) or self.batch_size
            if self.match and arm.model and arm in self.ideas:
                target = self._cost(self.baseline, width, self.match)
                own_width = matching_width(lambda each: self._cost(arm, each, str(self.match)), width, target)
                resized.append(f"To match the baseline's {self.match}, {arm.name} has the width {own_width}.")
            model = self._model(arm if arm.model else self.baseline, own_width)
            same_tokens = None if size == self.batch_size else max(steps * self.batch_size // size, 1)
            return replace(
                self._with_recipe(arm, model),
                model=model if arm.model or arm is self.baseline else None,
                source=arm.source and placed(arm.source),
                steps=arm.steps or same_tokens,
            )

        windows = max(steps * self.batch_size, *map(self._own_windows, (self.baseline, *self.ideas)))
        return Study(
            f"width-{width}",
            self._track_for(_FRESH_BUDGETS * windows),
            placed(self.baseline),
            list(map(placed, self.ideas)),
            grid={"lr": _RATES},
            trials=trials,
            steps=steps,
            width=width,
            select="last",
            batch_size=self.batch_size,
            margin=_MARGIN,
            eval_every=math.ceil(steps / _VALIDATIONS),
            limitations=" ".join(resized),
        )

    def _own_windows(self, arm: Arm) -> int:
        return (arm.steps or 0) * (_batch_size(arm) or self.batch_size)

    def _with_recipe(self, arm: Arm, model: Callable[..., torch.nn.Module]) -> Arm:
        optimizer = arm.optimizer or self.baseline.optimizer or "adamw"
        if isinstance(optimizer, str):
            has_beta2 = optimizer in ("adam", "adamw")
        else:
            has_beta2 = names(optimizer, "betas" if isinstance(optimizer, type) else "beta2")
        grid: dict[str, Any] = {"beta2": _BETA2} if has_beta2 and "betas" not in arm.grid else {}
        decays = weight_decays(replace(arm, optimizer=optimizer), self.baseline)
        tuned = replace(arm, grid={**decays, **grid, **arm.grid})
        tuned = with_own_rates(tuned, model, self.data)
        if arm is not self.baseline:
            return tuned
        schedule = ADAMW.schedule if tuned.schedule is None else tuned.schedule
        return replace(tuned, optimizer=optimizer, schedule=schedule)

    def _model(self, arm: Arm, width: int) -> Callable[..., torch.nn.Module]:
        model = arm.model or _gpt
        if "width" in arm.grid:
            raise InputError(
                f"arm {arm.name!r} has `width` in its grid, but the ladder sets that: give it `widths`"
            )
        if names(model, "width"):
            return functools.partial(model, width=width)
        if self.needs_width:
            raise InputError(
                f"the model of arm {arm.name!r} must name `width`, so that the ladder can size it, as in "
                f"lambda data, width: Gpt(data.outputs, width)"
            )
        return model

    def _cost(self, arm: Arm, width: int, kind: str) -> int:
        try:
            return cost_of(kind, self._model(arm, width), arm, self.track)
        except InputError as error:
            raise InputError(f"arm {arm.name!r} at width {width}: {error}") from error

    def _track_for(self, windows: int) -> Track:
        """With no more rows than are needed, taken evenly from the whole text."""
        context = self.data.inputs
        track = language_track(context, windows) if self.text is None else self.track
        data = track.data
        assert isinstance(data, Splits) and data.test_groups is not None
        validation, test = (
            max(tokens // context, _FEWEST_HELD_OUT) for tokens in (_VALIDATION_TOKENS, _TEST_TOKENS)
        )
        *test_split, groups = _thinned((*data.test, data.test_groups), test)
        splits = _thinned(data.train, windows), _thinned(data.validation, validation), tuple(test_split)
        return replace(track, data=Splits(*splits, classes=data.classes, info=data.info, test_groups=groups))


def _gpt(data: Splits, width: int) -> Gpt:
    return Gpt(data.outputs, width, data.inputs)


def _thinned(columns: Sequence[torch.Tensor], rows: int) -> tuple[torch.Tensor, ...]:
    if rows >= len(columns[0]):
        return tuple(columns)
    return tuple(column[torch.arange(rows) * len(column) // rows] for column in columns)


def _batch_size(arm: Arm) -> int | None:
    sizes = arm.grid.get("batch_size", [None])
    if isinstance(sizes, Range) or len(sizes) > 1:
        raise InputError(
            f"arm {arm.name!r} has several batch sizes, but on a ladder the size sets the steps: make "
            f"each an idea of its own"
        )
    if "batch_size" in arm.grid and (type(sizes[0]) is not int or sizes[0] < 1):
        raise InputError(
            f"batch_size must be a whole number from 1 up, but arm {arm.name!r} has {sizes[0]!r}"
        )
    return sizes[0]


def _checked_widths(widths: Any) -> list[int]:
    given = listed(WIDTHS if widths is None else widths.tolist() if hasattr(widths, "tolist") else widths)
    if not given or not all(isinstance(w, numbers.Integral) and w is not True and int(w) > 0 for w in given):
        raise InputError(f"widths are one or more whole numbers from 1 up, such as [16, 32], not {widths!r}")
    if len(set(given)) < len(given):
        raise InputError(f"a width is named twice in {widths!r}")
    return sorted(map(int, given))
