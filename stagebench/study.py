"""`Study` and `Suite`: their specifications, joined to the runner."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stagebench.options import Options
from stagebench.spec import Arm, Signature, StudySpec, SuiteSpec
from stagebench.tracks.track import Track

if TYPE_CHECKING:
    from stagebench.runner.session import StudyResult
    from stagebench.runner.suite_session import SuiteResult

__all__ = ["Arm", "Signature", "Study", "Suite"]


@dataclass(frozen=True, eq=False)
class Study(StudySpec):
    """Does `idea`, one arm or a list of them, beat `baseline` on `track`?

    A study file defines `study`: a Study, or a function that returns one. That function's keywords, which
    need defaults, are settings that `--set` can change.

    track: None where every arm has `run`; the study then says `higher_is_better`.
    grid: values to tune for every arm: lr, wd, clip, batch_size, and any keyword that its functions name.
        Each key has a list or a `Range`.
    trials: how many configs each arm tries. The default is the largest grid's, and with a `Range` 24 or more.
    epochs, steps: the budget, in one unit or the other. Without one, it doubles until the arms level off.
    select: test each run's "best" model on validation, or its "last". The default is "best", unless an arm
        has a hook, a procedure, or a loss or schedule that depends on how long the run is.
    metric, metric_name, higher_is_better: replace the track's.
    margin: the smallest effect that matters, as a share of the baseline's loss, or of its error where the
        metric is a share. The default is 0.02, and under stage2 0.05 of the mean.
    controls: arms that `--controls` compares with the idea.
    math_check: a function without arguments that returns a dict of figures, `passed` among them.
    model_name, limitations: text for the report.
    eval_every: validate every so many steps, in place of 25 times at most.
    metrics: further `metric(model, *split)` by name. They are reported, and decide nothing.
    width: set by `ladder`, whose baseline is also trained at other budgets.
    """

    track: Track | None  # type: ignore[assignment]

    def run(
        self,
        *,
        engine: str = "compiled",
        out: str | os.PathLike[str] | None = "results",
        seeds: int | str | None = None,
        protocol: str | None = None,
        controls: bool = False,
        threads: int | None = None,
        device: str = "cpu",
        resume: bool = False,
        trust_saved: bool = False,
        ray: str | None = None,
        quiet: bool = False,
        precision: str = "fp32",
    ) -> "StudyResult":
        """Runs the study as `python -m stagebench.run` does, whose flags these arguments are.

        With `out=None` nothing is saved. `quiet` hides the progress, but not the news of a slower engine.
        """
        from stagebench.runner.session import called_from_python, run_study  # only now: it takes a while

        options = Options(
            engine, out, seeds, protocol, controls, threads, device, resume, ray, trust_saved, precision
        )
        return run_study(self, options, called_from_python(options), quiet)


@dataclass(frozen=True, eq=False)
class Suite(SuiteSpec):
    """Does the idea beat the baseline across `studies`? Each is one task, and has the same ideas."""

    def run(
        self, *, out: str | os.PathLike[str] | None = "results", quiet: bool = False, **options: Any
    ) -> "SuiteResult":
        """Takes the arguments of `Study.run`, but not `seeds="auto"`."""
        from stagebench.runner.session import called_from_python
        from stagebench.runner.suite_session import run_suite

        checked = Options(out=out, **options)
        return run_suite(self, checked, called_from_python(checked), quiet)
