"""Where each arm's training step spends its time, on one core."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from stagebench.flops import forward_flops
from stagebench.options import Options
from stagebench.profiling.measuring import traced
from stagebench.profiling.peak import fma_peak
from stagebench.runner.batch import Batch
from stagebench.runner.dry_run import DryRun
from stagebench.spec import Arm
from stagebench.training.checks.checkpoint import Checkpoint
from stagebench.training.checks.conditions import Departure
from stagebench.training.engines.native import execution as native
from stagebench.training.run import RunState
from stagebench.training.trainer import Lane

_TIMED_FLOPS = 2e9  # for each stretch of native steps
_TIMED_EAGER_STEPS = 3
_MATRIX_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")


@dataclass(frozen=True)
class OperatorProfile:
    """For the mean step of a run."""

    operator: str
    seconds: float
    flops: float  # of matrix products alone
    share_of_peak: float


@dataclass(frozen=True)
class ArmProfile:
    arm: str
    engine: str  # the slowest that any of its stages needs
    steps: int
    total: OperatorProfile
    operators: list[OperatorProfile]  # the slowest first
    graphs: list[str]  # on request, of each different native step


@dataclass(frozen=True)
class TrainingProfile:
    study: str
    peak_flops_per_s: float
    arms: list[ArmProfile]


def profile_study(
    argument: str, assignments: Sequence[str], controls: bool, graphs: bool = False
) -> TrainingProfile | None:
    """None if the study did not load, which has then been reported."""
    options = Options(controls=controls, threads=1)
    for origin, study, _ in Batch([argument], assignments, options).studies:
        with origin.importable():
            dry, peak = DryRun(study, options), fma_peak(threads=1)
            return TrainingProfile(study.name, peak, [_profile(dry, arm, peak, graphs) for arm in dry.arms])
    return None


def _profile(dry: DryRun, arm: Arm, peak: float, with_graphs: bool) -> ArmProfile:
    """Sums over all the steps of a run, so that each stage weighs as much as it lasts."""
    stages, graphs = [], []
    seconds: dict[str, float] = defaultdict(float)
    flops: dict[str, float] = defaultdict(float)

    def watch(lane: Lane, steps: int) -> None:
        stages.append(steps)
        if with_graphs and lane.engine == "native":
            graphs.append(native.graph_text(lane.state))
        for name, step_seconds, step_flops in _operator_times(lane):
            seconds[name] += steps * step_seconds
            flops[name] += steps * step_flops

    def mean(name: str, seconds: float, flops: float) -> OperatorProfile:
        steps = max(sum(stages), 1)
        return OperatorProfile(name, seconds / steps, flops / steps, flops / seconds / peak if seconds else 0)

    engine = dry.rehearse(arm, watch).engine
    operators = [
        mean(name, seconds[name], flops[name]) for name in sorted(seconds, key=lambda n: -seconds[n])
    ]
    total = mean("whole step", sum(seconds.values()), sum(flops.values()))
    return ArmProfile(arm.name, engine, sum(stages), total, operators, list(dict.fromkeys(graphs)))


def _operator_times(lane: Lane) -> list[native.OperatorTime]:
    if lane.engine == "native":
        assert lane.profile is not None
        with suppress(Departure), Checkpoint(lane.state):
            steps = int(min(max(_TIMED_FLOPS / max(lane.profile.flops, 1), 8), 200))
            return native.profile(lane.state, steps)
    return _pytorch_times(lane.state)


def _pytorch_times(state: RunState) -> list[native.OperatorTime]:
    """PyTorch's operators in a plain forward and backward pass."""
    trained = [parameter for parameter in state.model.parameters() if parameter.requires_grad]

    def passes() -> None:
        for _ in range(_TIMED_EAGER_STEPS):
            state.compute_loss(state.batch()).backward(inputs=trained)

    events, flops = traced(passes, record_shapes=True), Counter[str]()
    for event in events.key_averages(group_by_input_shape=True):
        if event.key in _MATRIX_PRODUCTS:
            flops[event.key] += event.count * _flops(event.key.removeprefix("aten::"), event.input_shapes)
    return [
        native.OperatorTime(
            event.key,
            1e-6 * event.self_cpu_time_total / _TIMED_EAGER_STEPS,
            flops[event.key] // _TIMED_EAGER_STEPS,
        )
        for event in events.key_averages()
    ]


def _flops(name: str, shapes: list[list[int]]) -> int:
    operands = [torch.empty(shape, device="meta") for shape in shapes[: 3 if "add" in name else 2]]
    result = operands[-2].new_empty(*operands[-2].shape[:-1], operands[-1].shape[-1])
    return forward_flops(name, lambda position, _: operands[position], result)
