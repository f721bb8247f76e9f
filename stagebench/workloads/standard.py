"""`standard_suite`: one idea about training, on six workloads that need no download."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import nn

from stagebench.study import Arm, Study, Suite
from stagebench.tracks.mnist1d import mnist1d_track
from stagebench.tracks.track import Splits, Track
from stagebench.workloads import networks, problems
from stagebench_kernels.errors import InputError

VALIDATIONS = 20  # of a run


@dataclass(frozen=True)
class Workload:
    """The rates surround AdamW's best, and the epochs are those after which it has levelled off."""

    track: Callable[[], Track]
    network: Callable[[Splits], nn.Module]
    rates: tuple[float, ...]
    epochs: int
    batch_size: int

    def study(self, name: str, baseline: Arm, ideas: Sequence[Arm]) -> Study:
        network, track = self.network, self.track()
        assert isinstance(track.data, Splits)
        steps = self.epochs * math.ceil(len(track.data.train[0]) / self.batch_size)

        @functools.cache  # an arm that is also another's source must stay one object
        def placed(arm: Arm) -> Arm:
            if arm.model or arm.run:
                raise InputError(
                    f"arm {arm.name!r} brings {'a model' if arm.model else '`run`'}, but each task of the "
                    f"standard suite trains its own model: leave it out, or put your own studies in a Suite"
                )
            # Not the class itself, whose keywords would become keys of the grid.
            model = (lambda data: network(data)) if arm is baseline else None
            return replace(arm, model=model, source=arm.source and placed(arm.source))

        return Study(
            name,
            track,
            placed(baseline),
            [placed(idea) for idea in ideas],
            grid={"lr": self.rates},
            epochs=self.epochs,
            batch_size=self.batch_size,
            eval_every=math.ceil(steps / VALIDATIONS),
        )


WORKLOADS = {
    "table": Workload(problems.friedman_table, networks.Mlp, (0.001, 0.003, 0.01), 48, 32),
    "images": Workload(problems.noisy_digits, networks.ImageCnn, (0.001, 0.003, 0.01), 36, 32),
    "mnist1d": Workload(mnist1d_track, networks.SignalCnn, (0.007, 0.02, 0.06), 72, 64),
    "sequences": Workload(problems.narma, networks.Gru, (0.007, 0.02, 0.06), 160, 16),
    "characters": Workload(problems.invented_text, networks.CharacterTransformer, (0.01, 0.03, 0.1), 20, 32),
    "graph": Workload(problems.communities, networks.Gcn, (0.001, 0.003, 0.01), 160, 1),
}
_ADAMW = Arm("AdamW", optimizer="adamw")


def standard_suite(
    name: str,
    baseline: Arm = _ADAMW,
    idea: Arm | Sequence[Arm] | None = None,
    tasks: str | Sequence[str] | None = None,
) -> Suite:
    """Sets `idea`, one arm or a list of them, against `baseline` on each task, by the strict protocol.

    The tasks bring the data, the models, the rates and the budgets. Every model has its hidden layers in
    `body` and its output layer in `head`.
    tasks: any of table, images, mnist1d, sequences, characters and graph. The default is all six.
    """
    if idea is None:
        raise InputError('the standard suite needs an idea, such as idea=Arm("SGD", optimizer="sgd")')
    ideas = _listed(idea)
    for arm in (baseline, *ideas):
        if not isinstance(arm, Arm):
            raise InputError(f"the baseline and the ideas must each be an Arm, not {arm!r}")
    chosen = list(WORKLOADS) if tasks is None else _listed(tasks)
    for task in chosen or [tasks]:
        if task not in list(WORKLOADS):
            raise InputError(f"unknown task {task!r}; choose one or more of {', '.join(WORKLOADS)}")
        if chosen.count(task) > 1:
            raise InputError(f"the task {task!r} is named twice")
    return Suite(name, [WORKLOADS[task].study(task, baseline, ideas) for task in chosen])


def _listed(given: object) -> list:
    return list(given) if isinstance(given, list | tuple) else [given]
