"""The model behind a compared run. Nothing stores one, so its run is trained again and checked."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from stagebench.options import Options
from stagebench.runner.progress import Display
from stagebench.runner.runs import Candidate, Result, StudyJob
from stagebench.runner.saving import replay
from stagebench.runner.worker import Worker
from stagebench.spec import StudySpec
from stagebench_kernels.errors import InputError, check_choice


@dataclass(frozen=True)
class TestedModels:
    """A procedure may build any model, which stored weights could not bring back without pickled code."""

    study: StudySpec  # complete
    options: Options
    compared: Mapping[str, tuple[Candidate, Sequence[Result]]]  # each arm's runs, from seed 0 on

    def of(self, arm: str, seed: int) -> nn.Module:
        check_choice("arm", arm, tuple(self.compared))
        candidate, runs = self.compared[arm]
        if seed not in range(len(runs)):
            raise InputError(f"arm {arm!r} was compared on seeds 0 to {len(runs) - 1}, not on {seed!r}")
        job, saved = StudyJob(candidate, int(seed)), runs[int(seed)]
        worker = Worker(self.study, self.options)
        if worker.arms[arm].run is not None:
            raise InputError(f"arm {arm!r} is a script, whose model stagebench never sees")
        if saved.value is None:
            raise InputError(f"{job} diverged, so no model was tested")
        run, again = worker.tested(job)
        repeats = itertools.chain([again], (worker.tested(job).result for _ in itertools.count()))
        by_seed = [result.value for result in runs if result.value is not None]
        if problem := replay.disagreement(saved, repeats.__next__, by_seed, self.options, is_suspected=False):
            raise InputError(f"something that the study uses has changed since it ran: {job} {problem}")
        if again.value != saved.value:
            Display(self.study.name).say(
                f"{job} does not repeat exactly here: this model scores {again.value}, not {saved.value}"
            )
        return run.evaluated
