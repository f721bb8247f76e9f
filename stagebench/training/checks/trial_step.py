"""Each run's step is tried and taken back before a fast engine gets it."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagebench.training.checks.inspection import StepProfile, backward_nodes, inspect_forward
from stagebench.training.checks.mistakes import check_loss, reported
from stagebench.training.guard.calls import CallLog
from stagebench.training.guard.checkpointing import WithoutCheckpoints
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.guard.trial import Trial
from stagebench.training.guard.watch import Refused
from stagebench.training.run import RunState
from stagebench.user_code import failing_line, is_ours
from stagebench_kernels.closeness import is_close, norm
from stagebench_kernels.errors import Unsupported

_MOST_KINDS = 256


class Unsettled(Unsupported):
    """The step changes Python state, or may. A cache does so only once."""

    def __init__(self, reason: str, where: str, until: int) -> None:
        super().__init__(reason, where)
        self.until = until  # the step after the one that does


@dataclass(eq=False)
class StepKind:
    """What all runs have in common whose steps make the same calls, on the same shapes."""

    profile: StepProfile
    audits: dict[Hashable, Any] = field(default_factory=dict)


class TriedStep(NamedTuple):
    """One run's step, which changes no Python state."""

    kind: StepKind
    constants: list[Any]  # of its calls
    answers: dict[int, tuple[int, ...]]  # by batch size, what Python's conditions on tensors came to
    snapshot: Snapshot  # all that it reads, but for the values of parameters and buffers
    draws: bool  # whether it draws random numbers
    only_native: Unsupported | None  # why no stack can take it


class Trials:
    """Every run's step is watched and logged. Only a new log is inspected for mistakes and for its cost."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, StepKind] = {}
        self._lines: dict[str, str] = {}  # the user's line that has each effect

    def try_step(self, state: RunState) -> TriedStep:
        """On the full batch and the short one. Raises Unsupported, or InputError for a mistake."""
        trial, steps = Trial(state), state.order.one_of_each_size(state.step)
        direct = WithoutCheckpoints(list(state.model.buffers()))
        try:
            with warnings.catch_warnings(action="ignore"):  # the inspection gives them
                logs, losses, draws = zip(
                    *[self._log(trial, state, step, direct) for step in steps], strict=True
                )
        except BaseException:
            trial.undo()
            raise
        if name := trial.snapshot.array_on(trial.own):
            raise Unsupported(f"the NumPy array `{name}` shares a weight's memory", state.loss.where)
        sizes = [len(state.order.indices(step)) for step in steps]
        answers = {size: tuple(log.answers) for size, log in zip(sizes, logs, strict=True)}
        key = _layout(state, trial), *answers.items(), *(tuple(log.calls) for log in logs)
        if (kind := self._kinds.get(key)) is None:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds.clear()
            full, *short = (_inspect(trial, state, *each, direct) for each in zip(steps, losses, strict=True))
            obstacle = full.obstacle or (short[0].obstacle if short else None)
            kind = self._kinds[key] = StepKind(replace(full, obstacle=obstacle))
        constants = [each for log in logs for each in log.constants]
        return TriedStep(
            kind, constants, answers, trial.snapshot, any(draws), _only_native(state, trial, direct)
        )

    def _log(
        self, trial: Trial, state: RunState, step: int, direct: WithoutCheckpoints
    ) -> tuple[CallLog, Tensor, bool]:
        """The step's calls, its loss, and whether it drew random numbers."""

        def logged(log: CallLog) -> tuple[CallLog, Tensor]:
            with torch._C.DisableTorchFunction():
                batch, clock = state.batch(step), state.clock()
            log.number([*batch, clock], only=Tensor)
            with direct:
                log.note(loss := state.loss(state.model, batch, clock))
            with torch._C.DisableTorchFunction():
                check_loss(loss)
                custom = [node for node in backward_nodes(loss) if _runs_python(node)]
            for node in custom:
                node.register_prehook(lambda gradients: log.number(gradients, only=Tensor))
                node.register_hook(lambda gradients, _: log.note(gradients))
            if custom:
                _differentiate(state, loss)
            return log, loss

        until = max(step, state.step) + 1
        try:
            with reported(state.loss.function, passing=Unsupported):
                log, loss = trial.run(logged, warm=True)
        except Refused as refused:  # a package may do such things only at its first call
            reason, where = refused.refusal.args
            raise Unsettled(reason, where or state.loss.where, until) from None
        if not trial.find_computed(log):
            raise Unsettled(
                "the short batch sets other attributes than the full one", state.loss.where, until
            )
        if effect := trial.effect():
            if effect not in self._lines:
                again = trial.locate(lambda: _differentiate(state, state.compute_loss(state.batch(step))))
                self._lines[effect] = again or state.loss.where
            raise Unsettled(effect, self._lines[effect], until)
        _require_no_other_gradient(state, trial.snapshot, loss)
        drew = trial.drew()
        trial.undo(harmless=True)
        return log, loss.detach(), drew


def _require_no_other_gradient(state: RunState, snapshot: Snapshot, loss: Tensor) -> None:
    """`backward` would leave a `.grad` on any tensor that wants one. A fast engine serves only the model."""
    others = {id(x) for x in snapshot.tensors if x.requires_grad} - set(map(id, state.model.parameters()))
    for node in backward_nodes(loss) if others else ():
        if id(getattr(node, "variable", None)) in others:
            name = snapshot.name_of(node.variable)
            raise Unsupported(f"a tensor outside the model takes a gradient: `{name}`", state.loss.where)


def _only_native(state: RunState, trial: Trial, direct: WithoutCheckpoints) -> Unsupported | None:
    for _, name in trial.snapshot.computed:
        return Unsupported(f"the step sets a layer's attribute `{name}`", state.loss.where)
    return None if direct.where is None else Unsupported("the step uses `checkpoint`", direct.where)


def _layout(state: RunState, trial: Trial) -> Hashable:
    """Of the inputs that a log knows by their numbers."""
    own = [(x.shape, x.dtype, x.requires_grad, x.layout is torch.strided and x.stride()) for x in trial.own]
    patterns = [(place, each.shape, each.pair_count) for place, each in trial.patterns.items()]
    return tuple(own), tuple(patterns), tuple([(each.shape[1:], each.dtype) for each in state.data])


def _runs_python(node: Any) -> bool:
    """Whether it is the backward pass of a custom autograd.Function, other than ours."""
    if not hasattr(node, "_forward_cls"):
        return False
    return not is_ours(
        getattr(getattr(node._forward_cls.backward, "__code__", None), "co_filename", "<unknown>")
    )


def _differentiate(state: RunState, loss: Tensor) -> None:
    try:
        torch.autograd.grad(loss, [x for x in state.model.parameters() if x.requires_grad], allow_unused=True)
    except Exception as error:  # the eager engine will cope with it, or report it
        reason = f"a trial of its backward pass raised {type(error).__name__}"
        raise Unsupported(reason, failing_line(error) or state.loss.where) from None


def _inspect(
    trial: Trial, state: RunState, step: int, first: Tensor, direct: WithoutCheckpoints
) -> StepProfile:
    """`first` is the loss of the logged pass, which this one must give again."""
    with trial, direct:
        loss, profile = inspect_forward(state, state.batch(step))
        if profile.obstacle is None:
            _differentiate(state, loss)
    if profile.obstacle is None and not is_close(loss, first, (1e-6 if loss.is_cpu else 1e-4) * norm(first)):
        reason = "the loss differs between two calls on the same batch and seed"
        return replace(profile, obstacle=Unsupported(reason, state.loss.where))
    return profile
