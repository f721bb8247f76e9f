"""`standard_suite`: one idea about training, on six workloads that need no download."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import nn

from stagebench.grids import Range
from stagebench.models import Gpt
from stagebench.study import Arm, Study, Suite
from stagebench.tracks.language import language_track
from stagebench.tracks.mnist1d import mnist1d_track
from stagebench.tracks.track import Splits, Track
from stagebench.workloads import networks, problems
from stagebench.workloads.recipe import ADAMW, checked_ideas, listed, weight_decays, with_own_rates
from stagebench_kernels.errors import InputError

RATES = Range(0.003, 0.3)
TRIALS = 12
VALIDATIONS = 8  # of a run


@dataclass(frozen=True)
class Workload:
    """A run is one pass over the training rows."""

    track: Callable[[], Track]
    network: Callable[[Splits], nn.Module]
    batch_size: int

    def study(self, name: str, baseline: Arm, ideas: Sequence[Arm]) -> Study:
        network, track = self.network, self.track()
        data = track.data
        assert isinstance(data, Splits)
        steps = math.ceil(len(data.train[0]) / self.batch_size)

        @functools.cache  # an arm that is also another's source must stay one object
        def placed(arm: Arm) -> Arm:
            if arm.model or arm.run:
                raise InputError(
                    f"arm {arm.name!r} brings {'a model' if arm.model else '`run`'}, but each task of the "
                    f"standard suite trains its own model: leave it out, or put your own studies in a Suite"
                )
            # Not the class itself, whose keywords would become keys of the grid.
            model = (lambda data: network(data)) if arm is baseline else None
            arm = with_own_rates(
                replace(arm, grid={**weight_decays(arm, baseline), **arm.grid}), network, data
            )
            return replace(arm, model=model, source=arm.source and placed(arm.source))

        return Study(
            name,
            track,
            placed(baseline),
            [placed(idea) for idea in ideas],
            grid={"lr": RATES},
            trials=TRIALS,
            epochs=1,
            batch_size=self.batch_size,
            eval_every=math.ceil(steps / VALIDATIONS),
        )


WORKLOADS = {
    "table": Workload(problems.friedman_table, networks.Mlp, 64),
    "images": Workload(problems.distorted_digits, networks.ImageCnn, 32),
    "mnist1d": Workload(lambda: mnist1d_track(extra=44_000), networks.SignalCnn, 64),
    "sequences": Workload(problems.narma, networks.Gru, 16),
    "characters": Workload(
        lambda: language_track(32, 4096), lambda data: Gpt(data.outputs, 16, data.inputs), 8
    ),
    "graph": Workload(problems.communities, networks.Gcn, 8),
}


def standard_suite(
    name: str,
    baseline: Arm = ADAMW,
    idea: Arm | Sequence[Arm] | None = None,
    tasks: str | Sequence[str] | None = None,
) -> Suite:
    """Sets `idea`, one arm or a list of them, against `baseline` on each task, by the strict protocol.

    The tasks bring the data, the models, the rates and the budgets. Every model has its hidden layers in
    `body` and its output layer in `head`.
    baseline: by default AdamW with warm-up and decay to zero. Its weight decay is tuned with its rate.
    tasks: any of table, images, mnist1d, sequences, characters and graph. The default is all six.
    """
    if idea is None:
        raise InputError('the standard suite needs an idea, such as idea=Arm("SGD", optimizer="sgd")')
    ideas = checked_ideas(baseline, idea)
    chosen = list(WORKLOADS) if tasks is None else listed(tasks)
    for task in chosen or [tasks]:
        if task not in list(WORKLOADS):
            raise InputError(f"unknown task {task!r}; choose one or more of {', '.join(WORKLOADS)}")
        if chosen.count(task) > 1:
            raise InputError(f"the task {task!r} is named twice")
    return Suite(name, [WORKLOADS[task].study(task, baseline, ideas) for task in chosen])
