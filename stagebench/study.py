"""`Study`: a study's specification, joined to the runner."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stagebench.options import Options
from stagebench.spec import Arm, Signature, StudySpec

if TYPE_CHECKING:
    from stagebench.runner.session import StudyResult

__all__ = ["Arm", "Signature", "Study"]


@dataclass(frozen=True, eq=False)
class Study(StudySpec):
    """Does `idea`, one arm or a list of them, beat `baseline` on `track`?

    A study file defines `study`: a Study, or a function that returns one. That function's keywords, which
    need defaults, are settings that `--set` can change.

    grid: values to tune for every arm: lr, wd, clip, and any keyword that one of the arm's functions names.
    metric, metric_name, higher_is_better: replace the track's.
    margin: the smallest effect that matters, as a share of the baseline's mean.
    controls: arms that `--controls` compares with the idea.
    math_check: a function without arguments that returns a dict of figures, `passed` among them.
    model_name, limitations: text for the report.
    """

    def run(
        self,
        *,
        engine: str = "compiled",
        out: str | os.PathLike[str] | None = "results",
        seeds: int | str = 8,
        protocol: str | None = None,
        controls: bool = False,
        threads: int | None = None,
        device: str = "cpu",
        resume: bool = False,
        trust_saved: bool = False,
        ray: str | None = None,
        quiet: bool = False,
    ) -> "StudyResult":
        """Runs the study as `python -m stagebench.run` does, whose flags these arguments are.

        With `out=None` nothing is saved. `quiet` hides the progress, but not the news of a slower engine.
        """
        from stagebench.runner.session import run_from_python  # only now, since it takes a while

        options = Options(engine, out, seeds, protocol, controls, threads, device, resume, ray, trust_saved)
        return run_from_python(self, options, quiet)
