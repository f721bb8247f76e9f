"""A run as the user sees it: in progress (`Handle`) and finished (`Run`)."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagebench.training.checks.mistakes import reported
from stagebench.training.guard.reach import Opaque
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.guard.watch import Refused
from stagebench.training.optimizers import build
from stagebench.training.optimizers import state as optimizer_state
from stagebench.training.process import Stream
from stagebench.training.recipe import (
    Job,
    Recipe,
    call_with,
    check_count,
    keyword_names,
    named_by,
    parameters_of,
)
from stagebench.training.run import Hook, Losses, RunState, derive_key
from stagebench.training.start import Starter, bind_loss, check_model, clip_of
from stagebench.training.trainer import Usage
from stagebench.training.updates.numbers import Number
from stagebench.user_code import definition_line
from stagebench_kernels.errors import InputError

_SETTINGS = {"lr": ("lr", "initial_lr"), "wd": ("weight_decay",)}  # what grid keys are called in an optimiser


@dataclass(frozen=True)
class Cost:
    parameters: int  # of the final model
    flops_per_step: int  # of the last stage's step on a full batch
    training_flops: int  # of every step and closure call, those of forks and spawned runs included
    activation_bytes: int  # kept for the backward pass, in the stage that keeps most
    wall_s: float  # the run's own time, with an equal share of each stack that it was in


@dataclass(frozen=True, eq=False)
class Run:
    seed: int
    config: dict[str, Any]
    model: nn.Module = field(repr=False)  # in evaluation mode
    evaluated: nn.Module = field(repr=False)  # the model, unless the idea put other weights forward
    losses: list[float] = field(repr=False)  # one per step, up to the first that is not finite
    diverged: bool
    engine: str  # the slowest that any of its stages needed
    notes: dict[str, Any] = field(repr=False)
    observations: list[Any] = field(repr=False)
    cost: Cost = field(repr=False)
    steps_per_epoch: int = field(default=0, repr=False)


class _Diverged(BaseException):
    """Ends the procedure of a run whose weights are no longer worth looking at."""


class Handle(Opaque):
    """A run in progress, as a procedure or an `after_step` gets it."""

    def __init__(
        self,
        starter: Starter,
        recipe: Recipe,
        config: dict[str, Any],
        offered: Mapping[str, Any],
        state: RunState,
        usage: Usage,
        stream: Stream,
    ) -> None:
        self.config = config
        self.notes: dict[str, Any] = {}  # for the idea's own use; it reaches the finished run
        self.observations: list[Any] = []
        self._starter, self._recipe, self._offered = starter, recipe, dict(offered)
        self._state, self._stream, trainer = state, stream, starter.trainer
        self._lane = trainer.lane_type(trainer, state, usage)
        self._streams = trainer.executor.streams
        self._evaluated: nn.Module | None = None
        self._report: Callable[[float], None] | None = None  # only the main run has one
        self._training = False
        self._spawned = 0
        self._observed_at = -1
        self._built_with = optimizer_state.settings_of(state.optimizer)

    @property
    def seed(self) -> int:
        return self._offered["seed"]

    @property
    def model(self) -> nn.Module:
        return self._state.model

    @property
    def evaluated(self) -> nn.Module:
        """The module that metrics are measured on: the model, until something else is assigned."""
        return self.model if self._evaluated is None else self._evaluated

    @evaluated.setter
    def evaluated(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"run.evaluated must be a torch.nn.Module, not {type(module).__name__}")
        self._evaluated = None if module is self.model else module

    @property
    def data(self) -> tuple[Tensor, ...]:
        """The training data. Other runs may share it, and later ones meet what this one writes to it."""
        return self._state.data

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self._state.step

    @property
    def steps(self) -> int:
        """The budget."""
        return self._state.steps

    @property
    def steps_per_epoch(self) -> int:
        return self._state.order.steps_per_epoch

    @property
    def epochs(self) -> int:
        return self._state.epochs

    @property
    def losses(self) -> list[float]:
        self._check_unrecorded("losses")
        return self._state.losses

    @property
    def diverged(self) -> bool:
        return self._state.diverged

    def batch(self, step: int | None = None) -> tuple[Tensor, ...]:
        """A copy of the batch of any step, by default the next."""
        self._check_unrecorded("batch")
        return self._state.batch(step)

    def train(
        self, steps: int | None = None, *, epochs: int | None = None, lr_factor: float | Sequence[float] = 1.0
    ) -> None:
        """Trains for some steps or epochs; by default for one step per factor, or the rest of the budget.

        `lr_factor` multiplies every group's rate, on top of the schedule. If the run diverges, its procedure
        ends here; a fork or a spawned run only stops, with `diverged` set.
        """
        self._check_idle("train")
        factors = self._lr_factors(steps, epochs, lr_factor)
        planned = self._scheduled(range(self.step, self.step + len(factors)))
        if len(factors) and not self.diverged:
            with self._streams.using(self._stream), torch.enable_grad(), self._stage():
                self._advance(factors, planned)
        if self.diverged and self._report is not None:
            raise _Diverged

    def fork(self) -> "Handle":
        """An independent copy, optimiser included, that meets the same batches and random draws."""
        self._check_idle("fork")
        state = self._state
        memo: dict[int, Any] = {}
        model, optimizer = optimizer_state.copy_together(state.model, state.optimizer, memo)
        copied = dataclasses.replace(
            state, model=model, optimizer=optimizer, losses=Losses(state.losses), compiled=None, update=None
        )
        copied.schedulers = copy.deepcopy(state.schedulers, memo)
        fork = self._offspring(self._recipe, self._offered, copied, self._streams.copy(self._stream))
        fork._built_with = self._built_with
        fork.notes, fork._evaluated = copy.deepcopy((self.notes, self._evaluated), memo)
        return fork

    def spawn(
        self, make_model: Any = None, *, loss: Any = None, epochs: int | None = None, **values: Any
    ) -> "Handle":
        """A new run on the same data, such as a teacher, with streams of its own. This run pays for it."""
        self._check_idle("spawn")
        given = {"make_model": make_model, "loss": loss, "epochs": epochs}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        changes |= {} if epochs is None else {"steps": None}
        recipe = dataclasses.replace(self._recipe, after_step=None, initialise=None, **changes)
        recipe.check([values])
        self._spawned += 1
        job = Job(self.config, derive_key(self._state.seed, "spawn", self._spawned) >> 1)
        offered, stream = {**self._offered, **values}, Stream()
        with self._streams.using(stream):
            return self._offspring(
                recipe, offered, self._starter.start(recipe, job, offered, self.data), stream
            )

    def replace(self, model: nn.Module, source: Callable[[str], Any] | None = None) -> None:
        """Goes on with another model. A parameter inherits the optimiser state of the one with its name.

        `source(name)` may give another old name, (old name, index) for a part, or None for a fresh start.
        """
        self._check_idle("replace")
        check_model(model).to(self.data[0].device)
        origins = optimizer_state.find_origins(dict(self.model.named_parameters()), model, source)
        self._state.model = model
        self._rebuild_optimizer(origins)

    def set(self, loss: Callable[..., Tensor] | None = None, **values: Any) -> None:
        """Changes the loss, or lr, wd, clip or any keyword that the functions name, from the next step on."""
        self._check_idle("set")
        recipe = self._recipe if loss is None else dataclasses.replace(self._recipe, loss=loss)
        recipe.check([values])
        self._recipe = recipe
        self._offered.update(values)
        self._state.loss = bind_loss(recipe, len(self.data), self._offered)
        self._state.clip = clip_of(self._offered)
        named = keyword_names(recipe.optimizer, 1) if callable(recipe.optimizer) else list(values)
        if not values.keys().isdisjoint(["lr", "wd", *named]):
            self._rebuild_optimizer(given={name for key in values for name in _SETTINGS.get(key, (key,))})

    def _next_observation(self) -> int:
        every = self._recipe.observe_every or self.steps_per_epoch
        return every(self) if callable(every) else (self.step // every + 1) * every

    def _check_idle(self, method: str) -> None:
        if self._training:
            raise InputError(f"run.{method} belongs in a procedure, between two calls of run.train")

    def _check_unrecorded(self, name: str) -> None:
        if type(self._state.step) is Number:
            raise Refused(f"it reads `run.{name}`")

    def _offspring(
        self, recipe: Recipe, offered: Mapping[str, Any], state: RunState, stream: Stream
    ) -> "Handle":
        return Handle(self._starter, recipe, self.config, offered, state, self._lane.usage, stream)

    def _rebuild_optimizer(
        self, origins: optimizer_state.Origins | None = None, given: Set[str] = frozenset()
    ) -> None:
        if origins is None:
            origins = {id(parameter): (parameter, ...) for parameter in self.model.parameters()}
        state, old = self._state, self._state.optimizer
        kinds = list(map(type, state.own_optimizers))
        self._starter.equip(self._recipe, state, self._offered)
        built_with, self._built_with = self._built_with, optimizer_state.settings_of(state.optimizer)
        if state.schedulers is not None:
            state.schedulers.catch_up(state.step)
        optimizer_state.carry_state(old, state.optimizer, origins, built_with, given)
        if list(map(type, state.own_optimizers)) != kinds:
            state.needs = None

    def _lr_factors(self, steps: int | None, epochs: int | None, lr_factor: Any) -> np.ndarray:
        factors = np.asarray(lr_factor, dtype=np.float64)
        if steps is not None and epochs is not None:
            raise InputError("give run.train steps or epochs, not both")
        if epochs is not None:
            check_count("epochs", epochs, least=0)
            steps = epochs * self.steps_per_epoch
        if steps is None:
            steps = len(factors) if factors.ndim else max(self.steps - self.step, 0)
        check_count("steps", steps, least=0)
        if factors.shape not in ((), (steps,)):
            raise InputError(f"lr_factor must be one number or {steps}, one per step, not {factors.size}")
        return _checked(np.full(steps, factors), self.step)

    def _scheduled(self, steps: range) -> np.ndarray:
        if (schedule := self._recipe.schedule) is None:
            return np.ones(len(steps))
        named = named_by(schedule, 2, self._offered)
        with reported(schedule):
            return _checked(np.array([float(schedule(i, self.steps, **named)) for i in steps]), steps.start)

    @contextmanager
    def _stage(self) -> Iterator[None]:
        """It also ends on an error, which a procedure may catch."""
        state, recipe = self._state, self._recipe
        if recipe.procedure is not None and not optimizer_state.is_current(state.optimizer, self.model):
            self._rebuild_optimizer()
        build.set_mode(state.optimizer, "train")
        self._training, state.hook = True, recipe.after_step and self._bound_hook(recipe.after_step)
        try:
            yield
        finally:
            self._training, state.hook = False, None  # which refers back to this handle
            build.set_mode(state.optimizer, "eval")

    def _advance(self, factors: np.ndarray, planned: np.ndarray) -> None:
        state, lane, schedule = self._state, self._lane, self._recipe.schedule
        # The schedule has given `planned` in advance, so a hook must not change its answers.
        watched = schedule is not None and state.has_own_update
        read = Snapshot([schedule], foresees=True, all_values=True) if watched else None
        lane.begin_stage()
        observed = self._report is not None and self._recipe.observe is not None
        end = state.step + len(factors)
        while state.step < end and not state.diverged:
            due = self._next_observation() if observed else end + 1
            steps = range(state.step, min(state.step + lane.chunk_size, due, end))
            scheduled = planned[state.step - end :][: len(steps)]
            lane.advance(factors[state.step - end :][: len(steps)] * scheduled)
            if read and (name := read.change()) and (self._scheduled(steps) != scheduled).any():
                raise InputError(
                    f"the schedule is called in advance, but depends on `{name}`, which training changes; "
                    "let the hook set the optimiser's rate, or give run.train an lr_factor",
                    where=definition_line(schedule),
                )
            if self._report is not None:
                self._report(state.step / state.steps)
            if state.step == due:
                build.set_mode(state.optimizer, "eval")
                self._observe()
                build.set_mode(state.optimizer, "train")
                if state.step < end and not state.diverged:
                    lane.recheck()
        lane.end_stage()

    def _bound_hook(self, after_step: Callable[..., Any]) -> Hook:
        first = [parameter.name for parameter in parameters_of(after_step)[:1]]
        named = named_by(after_step, 1, {**self._offered, "run": self, "steps": self.steps, "step": 0})
        return Hook(after_step, self, first == ["run"], named)

    def _observe(self) -> None:
        self._observed_at = self.step
        if self._recipe.observe is not None and not self.diverged:
            with self._streams.using(None), torch.no_grad(), _evaluation_mode(self.evaluated):
                self.observations.append(self._recipe.observe(self))


def carry_out(starter: Starter, job: Job, report: Callable[[float], None], distrust: str) -> Run:
    """One whole run. It is called in a coroutine, and leaves the run's `wall_s` to the executor."""
    trainer, stream = starter.trainer, Stream()
    recipe = trainer.recipe
    trainer.executor.streams.use(stream)
    with reported():
        offered = {**(recipe.extras(job.seed) if recipe.extras else {}), **job.config, "seed": job.seed}
        state = starter.start(recipe, job, offered, starter.data(job, offered))
        trainer.memory.require(state)
        usage = Usage(trainer.selector.fastest, distrust)
        run = Handle(starter, recipe, dict(job.config), offered, state, usage, stream)
        run._report = report
        rates = state.schedulers is None and build.scheduled_rates(state.optimizer)
        with suppress(_Diverged):
            if recipe.procedure is None:
                run.train()
            else:
                call_with(recipe.procedure, offered, run)
        if run._observed_at != run.step:
            run._observe()
    if rates and rates == build.scheduled_rates(state.optimizer) and run.step >= run.steps:
        trainer.announce(
            "the optimiser has a learning-rate scheduler, but its rate never changed: "
            "return `(optimizer, scheduler)` to have it stepped"
        )
    profile, state.update = run._lane.profile, None  # which refers back to the handle
    cost = Cost(
        parameters=sum(parameter.numel() for parameter in run.model.parameters()),
        flops_per_step=round(profile.flops * state.order.batch_size / profile.rows) if profile else 0,
        training_flops=round(usage.flops),
        activation_bytes=usage.largest_activations,
        wall_s=math.nan,
    )
    run.model.eval()
    if run.evaluated is not run.model:
        run.evaluated.eval()
    results = ([*run.losses], run.diverged, usage.engine, run.notes, run.observations)
    return Run(job.seed, run.config, run.model, run.evaluated, *results, cost, run.steps_per_epoch)


def _checked(factors: np.ndarray, first_step: int) -> np.ndarray:
    wrong = np.flatnonzero(~(np.isfinite(factors) & (factors > -1e-12)))
    if len(wrong):
        step, factor = first_step + wrong[0], factors[wrong[0]]
        raise InputError(f"the lr factor of step {step} is {factor}, not a finite number of at least 0")
    return factors


@contextmanager
def _evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # parents come first, and pass their mode on
            if module.training != training or (training and module is model):
                module.train(training)
