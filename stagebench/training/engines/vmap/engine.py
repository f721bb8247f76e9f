"""Admits a run to a stack, lets it wait for the others, and has the stack audited."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.checks.trial_step import TriedStep
from stagebench.training.engines.protocol import Auditor, Mismatch, Mode
from stagebench.training.engines.vmap.kinds import Kind, kind_of, overlap
from stagebench.training.engines.vmap.payoff import stack_pays
from stagebench.training.engines.vmap.serving import Request, Seat, in_halves, serve
from stagebench.training.engines.vmap.stack import trained_parameters
from stagebench.training.engines.vmap.window import step_keys
from stagebench.training.executor import LARGEST_WAVE, Entangled, Executor
from stagebench.training.guard.trial import patterns_of
from stagebench.training.guard.values import Saved
from stagebench.training.process import torch_generators, torch_threads
from stagebench.training.run import RunState, registered
from stagebench.training.updates.tape import Tape
from stagebench_kernels.compiler.trace.derandomized import WithoutDropout
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.stacked.batching.counter_draws import CounterDraws
from stagebench_kernels.stacked.batching.rules import StackingMode
from stagebench_kernels.stacked.batching.uploads import Uploads
from stagebench_kernels.stacked.fallback import announcing

_MOST_REMEMBERED = 1024
_COPIES_OF_AN_ACTIVATION = 3  # itself, its gradient, and what they are made from
_SLOWER = "a stack of these runs would be no faster"


class Vmap:
    name = "vmap"

    def __init__(
        self,
        executor: Executor,
        announce: Callable[[str], None],
        must_pay: bool = False,
        runs: int | None = None,
    ) -> None:
        """With `must_pay`, it declines what eager does as fast. Without `runs`, any stack counts as full."""
        self._executor, self._announce, self._must_pay, self._runs = executor, announce, must_pay, runs
        self._kinds: dict[Hashable, Kind | Unsupported] = {}
        self._steadied: Mode | None = None
        self._others: list[Request] = []  # in the stack of a run that is being audited
        self._audited_from = 0  # that run's step

    def admit(self, state: RunState, step: TriedStep) -> Hashable:
        """Runs are of one kind if their steps made the same calls on the same constants."""
        where, own, trained = state.loss.where, registered(state.model), trained_parameters(state).values()
        runs = 1 if self._executor.alone else self._runs or LARGEST_WAVE
        # Before the trial, which a step that cannot gain need not pay for.
        if self._must_pay and not stack_pays(step.kind.profile, len(trained), runs, state.steps):
            raise Unsupported(_SLOWER)
        if overlap(own):
            raise Unsupported("two parameters or buffers share memory", where)
        places = {id(each): place for place, each in enumerate(own)}
        constants = [each.identity() if isinstance(each, Saved) else each for each in step.constants]
        order = tuple([places[id(each)] for each in trained])
        key = step.kind, tuple(constants), order, state.loss.precision
        seat = state.compiled = Seat(step, patterns_of(state.model))
        if key not in self._kinds:
            if len(self._kinds) >= _MOST_REMEMBERED:
                self._kinds.clear()
            try:
                with announcing(self._announce):
                    self._kinds[key] = kind_of(state)
            except Unsupported as refusal:
                self._kinds[key] = Unsupported(refusal.reason, refusal.where or where)
        if isinstance(kind := self._kinds[key], Unsupported):
            raise Unsupported(*kind.args)
        # The size of its stack decides between vmap and eager, and must not decide a run's draws.
        if self._must_pay and not kind.draws_as_eager:
            raise Unsupported("its random draws would not be the eager loop's", where)
        seat.kind = kind
        if state.device.type == "cuda":
            task = self._executor.task
            task.bytes = max(task.bytes, _COPIES_OF_AN_ACTIVATION * kind.activation_bytes)
        return *key[1:], kind.generated is None

    def differentiated(self, state: RunState) -> list[Tensor]:
        return list(itertools.compress(trained_parameters(state).values(), state.compiled.kind.reached))

    def admit_tape(self, state: RunState, tape: Tape) -> None:
        """The audit's step shows whether its calls can be batched."""

    def train(self, state: RunState, lr_factors: np.ndarray, auditor: Auditor | None = None) -> np.ndarray:
        """Raises Unsupported, with no step taken, if the stack would not pay or fails its audit."""
        return self._request(state, lr_factors, 0, auditor)

    def backward(self, state: RunState, draw: int, auditor: Auditor | None = None) -> Tensor:
        return self._request(state, None, draw, auditor)

    def bf16_obstacle(self, state: RunState) -> str:
        return "" if state.compiled.kind.generated else "vmap computes in fp32"

    @contextmanager
    def steadied(self, state: RunState) -> Iterator[Mode]:
        """If a stack's draws are not eager's, both go without dropout. On a GPU they share the others."""
        as_eager = state.compiled.kind.draws_as_eager
        self._steadied = mode = nullcontext if as_eager else WithoutDropout
        try:
            yield mode if as_eager or state.device.type == "cpu" else lambda: _with_counter_draws(state)
        finally:
            self._steadied = None

    def _request(
        self, state: RunState, lr_factors: np.ndarray | None, draw: int, auditor: Auditor | None
    ) -> Any:
        generator = torch_generators(state.device)[-1]
        request = Request(state, lr_factors, generator.get_state(), draw, auditor)
        if auditor is not None:
            answer = self._executor.stack(self._serve_kind, state.compiled.kind, request)
        elif self._others:
            answer = self._serve([*self._beside(request), request], self._steadied or nullcontext)[-1]
        else:
            [answer] = in_halves([request], lambda alone: self._serve(alone, self._steadied or nullcontext))
        generator.set_state(request.random_state)
        return answer

    def _serve_kind(self, requests: list[Request]) -> list[Any]:
        """Stacks the requests of one kind of step. A run that is a step or two ahead waits for the others."""
        for request in requests if self._executor.takes_turns else ():
            if name := request.state.compiled.step.snapshot.change():
                raise Entangled(name)
        spans = {
            (x.state.step, x.state.step + len(x.lr_factors)) for x in requests if x.lr_factors is not None
        }
        starts, stacks = sorted(start for start, _ in spans), dict[Hashable, list[Request]]()
        answers: dict[int, Any] = {}
        catch_up = starts[-1] if len(spans) > 1 and starts[-1] - starts[0] in (1, 2) else None
        for request in requests:
            if catch_up is not None and request.lr_factors is not None:
                request = replace(request, lr_factors=request.lr_factors[: catch_up - request.state.step])
            if request.lr_factors is None or len(request.lr_factors):
                stacks.setdefault(request.stack_key(), []).append(request)
        for members in stacks.values():
            try:
                if catch_up is None:
                    self._require_payoff(members)
                found = in_halves(members, self._serve_audited)
            except Unsupported as refusal:
                found = [Unsupported(*refusal.args) for _ in members]
            answers |= {id(member.state): answer for member, answer in zip(members, found, strict=True)}
        return [answers.get(id(request.state), np.empty(0)) for request in requests]

    def _require_payoff(self, requests: Sequence[Request]) -> None:
        seat, factors = requests[0].state.compiled, requests[0].lr_factors
        size = len(seat.kind.reached), len(requests), 1 if factors is None else len(factors)
        if self._must_pay and self._runs and not stack_pays(seat.step.kind.profile, *size, seat.kind):
            raise Unsupported(_SLOWER)

    def _serve_audited(self, requests: Sequence[Request]) -> list[Any]:
        """A batching rule can be right for the first run alone, so the audit is of a later one."""
        runs, last = len(requests), requests[-1]
        if runs == 1:  # as in the audit that admitted it
            return self._serve(requests, None)
        try:
            with self._auditing(last, requests) as auditor:
                auditor.before_steps(runs)
                if last.lr_factors is not None and last.state.update:
                    auditor.before_update(float(last.lr_factors[0]), runs)
        except Mismatch as mismatch:  # such a stack has taken no step yet
            raise Unsupported(str(mismatch), last.state.loss.where) from None
        answers = self._serve(requests, None)
        for request, losses in zip(requests[::-1], answers[::-1], strict=True):
            if request.lr_factors is not None and np.isfinite(losses[-1]):
                # The steps are taken, so it is too late to refuse them for what a further batch raises.
                with self._auditing(request, requests) as auditor, suppress(Unsupported):
                    auditor.after_steps(request.state.step + len(losses), runs)
                break
        return answers

    @contextmanager
    def _auditing(self, audited: Request, stack: Sequence[Request]) -> Iterator[Auditor]:
        """Inside, that run's requests are served in the last place of this stack."""
        assert audited.auditor is not None
        self._others, self._audited_from = [each for each in stack if each is not audited], audited.state.step
        try:
            yield audited.auditor
        finally:
            self._others = []

    def _beside(self, request: Request) -> Iterator[Request]:
        """The same request for the other runs of the audited stack, each at its own step and rate."""
        shift = request.state.step - self._audited_from
        for other in self._others:
            factors = request.lr_factors
            if other.state.update and factors is not None and other.lr_factors is not None:
                factors = other.lr_factors[:1]  # which its branch may depend on
            state = replace(other.state, step=other.state.step + shift) if shift else other.state
            yield Request(state, factors, other.random_state, request.evaluation)

    def _serve(self, requests: Sequence[Request], audit: Mode | None) -> list[Any]:
        with torch_threads(self._executor.torch_threads), announcing(self._announce):
            return serve(requests, audit)


@contextmanager
def _with_counter_draws(state: RunState) -> Iterator[None]:
    draws = CounterDraws([torch_generators(state.device)[-1].get_state()], state.device)
    keys = torch.from_numpy(step_keys([state.key], np.array([state.step]))).to(state.device)
    draws.begin(lambda: keys, 0)
    with Uploads(state.device), StackingMode(draws, only_draws=True), WithoutDropout():
        yield
