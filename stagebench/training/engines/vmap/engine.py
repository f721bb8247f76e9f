"""Admits a run to a stack, and lets it wait for the others."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.derandomized import WithoutDropout
from stagebench.training.engines.protocol import Examined, Mode
from stagebench.training.engines.vmap import serving
from stagebench.training.engines.vmap.counter_draws import CounterDraws
from stagebench.training.engines.vmap.fallback import announcing
from stagebench.training.engines.vmap.kinds import Kind, kind_of, overlap
from stagebench.training.engines.vmap.payoff import stack_pays
from stagebench.training.engines.vmap.rules import StackingMode
from stagebench.training.engines.vmap.stack import trained_parameters
from stagebench.training.engines.vmap.uploads import Uploads
from stagebench.training.engines.vmap.window import step_keys
from stagebench.training.guard.outline import constants
from stagebench.training.process import torch_threads
from stagebench.training.scheduler import LARGEST_WAVE, Entangled, Scheduler
from stagebench.training.state import RunState
from stagebench.training.streams import torch_generators
from stagebench.training.updates.tape import Tape
from stagebench_kernels.compiler.trace.recording import changed
from stagebench_kernels.errors import Unsupported

_MOST_REMEMBERED = 1024
_COPIES_OF_AN_ACTIVATION = 3  # itself, its gradient, and what they are made from
_SLOWER = "a stack of these runs would be no faster"


class Vmap:
    name = "vmap"

    def __init__(
        self,
        scheduler: Scheduler,
        announce: Callable[[str], None],
        must_pay: bool = False,
        runs: int | None = None,
    ) -> None:
        """With `must_pay`, it declines what eager does as fast. Without `runs`, any stack counts as full."""
        self._scheduler = scheduler
        self._must_pay = must_pay
        self._runs = runs
        self._announce = announce
        self._kinds: dict[Hashable, Kind | Unsupported] = {}
        self._steadied: Mode | None = None

    def admit(self, state: RunState, step: Examined) -> Hashable:
        snapshot, where = step.snapshot, state.loss.where
        runs = 1 if self._scheduler.alone else self._runs or LARGEST_WAVE
        # Before the trial, which a step that cannot gain need not pay for.
        if self._must_pay and not stack_pays(step.profile, snapshot, runs, state.steps):
            raise Unsupported(_SLOWER)
        if overlap([*snapshot.parameters.values(), *snapshot.buffers.values()]):
            raise Unsupported("two parameters or buffers share memory", where)
        key = (step.outline, constants(snapshot), tuple(trained_parameters(state)), state.loss.precision)
        known = self._kinds.get(key)
        if known is None or (isinstance(known, Kind) and changed(known.sources)):
            if len(self._kinds) >= _MOST_REMEMBERED:
                self._kinds.clear()
            try:
                with announcing(self._announce):
                    self._kinds[key] = kind_of(state, snapshot)
            except Unsupported as refusal:
                self._kinds[key] = Unsupported(refusal.reason, refusal.where or where)
        kind = self._kinds[key]
        if isinstance(kind, Unsupported):
            raise Unsupported(*kind.args)
        # The size of its stack decides between vmap and eager, and must not decide a run's draws.
        if self._must_pay and not kind.draws_as_eager:
            raise Unsupported("its random draws would not be the eager loop's", where)
        state.compiled, state.sources = serving.Seat(kind, snapshot, step.profile), kind.sources
        if state.device.type == "cuda":
            task = self._scheduler.task
            task.bytes = max(task.bytes, _COPIES_OF_AN_ACTIVATION * kind.activation_bytes)
        return key

    def differentiated(self, state: RunState) -> list[Tensor]:
        return list(itertools.compress(trained_parameters(state).values(), state.compiled.kind.reached))

    def admit_tape(self, state: RunState, tape: Tape) -> None:
        """The audit's step shows whether its calls can be batched."""

    def train(self, state: RunState, lr_factors: np.ndarray) -> np.ndarray:
        """Raises Unsupported, with no step taken, if the stack would not pay."""
        return self._request(state, lr_factors)

    def backward(self, state: RunState, draw: int) -> Tensor:
        return self._request(state, None, draw)

    def bf16_obstacle(self, state: RunState) -> str:
        return "" if state.compiled.kind.generated else "vmap computes in fp32"

    @contextmanager
    def steadied(self, state: RunState) -> Iterator[Mode]:
        """Where the draws differ, both go without dropout. On a GPU, PyTorch gets the stack's others."""
        as_eager = state.compiled.kind.draws_as_eager
        self._steadied = mode = nullcontext if as_eager else WithoutDropout
        try:
            yield mode if as_eager or state.device.type == "cpu" else lambda: _with_counter_draws(state)
        finally:
            self._steadied = None

    def _request(self, state: RunState, lr_factors: np.ndarray | None, evaluation: int = 0) -> Any:
        generator = torch_generators(state.device)[-1]
        request = serving.Request(state, lr_factors, generator.get_state(), evaluation)
        answer = self._scheduler.stack(self._serve, request.stack_key(), request)
        generator.set_state(request.random_state)
        return answer

    def _serve(self, requests: list[serving.Request]) -> list[Any]:
        if self._scheduler.takes_turns:
            for request in requests:
                if name := request.state.compiled.snapshot.change():
                    raise Entangled(name)
            seat, factors = requests[0].state.compiled, requests[0].lr_factors
            steps = 1 if factors is None else len(factors)
            if (
                self._must_pay
                and self._runs
                and not stack_pays(seat.profile, seat.snapshot, len(requests), steps, seat.kind)
            ):
                return [Unsupported(_SLOWER) for _ in requests]
        with torch_threads(self._scheduler.threads), announcing(self._announce):
            return serving.serve(requests, self._steadied)


@contextmanager
def _with_counter_draws(state: RunState) -> Iterator[None]:
    draws = CounterDraws([torch_generators(state.device)[-1].get_state()], state.device)
    keys = torch.from_numpy(step_keys([state.key], np.array([state.step]))).to(state.device)
    draws.begin(lambda: keys, 0)
    with Uploads(state.device), StackingMode(draws, only_draws=True), WithoutDropout():
        yield
