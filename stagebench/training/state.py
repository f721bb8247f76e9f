"""The state of one run. Every engine advances it in place, so a run can move from one engine to another."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagebench.training.mistakes import reported
from stagebench.user_code import definition_line
from stagebench_kernels import _native
from stagebench_kernels.precision import Precision, rounding


def derive_key(*parts: int | str) -> int:
    """64 bits that depend on the parts alone. Different labels give a seed its separate streams."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class BatchOrder:
    """Which rows each step trains on. An epoch uses every row once, so its last batch may be short."""

    def __init__(self, rows: int, batch_size: int, key: int | None) -> None:
        """`key` seeds the shuffle; None keeps the rows in order."""
        self.rows = rows
        self.batch_size = min(batch_size, rows)
        self.steps_per_epoch = -(-rows // self.batch_size)
        self.key = key
        self._latest = (-1, np.empty(0, np.int64))

    def epochs(self, first: int, count: int) -> np.ndarray:
        """For each of these epochs, its permutation of the rows."""
        if self.key is None:
            return np.tile(np.arange(self.rows, dtype=np.int64), (count, 1))
        orders = np.empty((count, self.rows), np.int64)
        _native.shuffle_rows(orders, self.key, first)
        return orders

    def epoch(self, epoch: int) -> np.ndarray:
        """The same for one epoch, kept for the next call. Do not write to it."""
        if self._latest[0] != epoch:
            self._latest = (epoch, self.epochs(epoch, 1)[0])
        return self._latest[1]

    def indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        return self.epoch(epoch)[position * self.batch_size : (position + 1) * self.batch_size]

    def one_of_each_size(self, step: int) -> list[int]:
        """The nearest step of this step's epoch with a full batch, and its last if that has a short one."""
        last = step - step % self.steps_per_epoch + self.steps_per_epoch - 1
        return [min(step, last - 1), last] if self.rows % self.batch_size else [step]

    def another_like(self, step: int, distance: int) -> int:
        """A step nearby whose batch has the same size, and other rows if there are any."""
        position, full = step % self.steps_per_epoch, self.rows // self.batch_size
        if position < full:
            return step - position + (position + distance) % full
        return step + distance * self.steps_per_epoch

    def rows_before(self, step: Any) -> Any:
        """How many rows the steps before this one have used, for one step or an array of steps."""
        epochs, position = divmod(step, self.steps_per_epoch)
        return epochs * self.rows + position * self.batch_size


@dataclass(eq=False)
class Slot:
    """One parameter in a built-in optimiser. The moments are contiguous and have its shape."""

    parameter: nn.Parameter
    lr: float
    wd: float
    first: Tensor  # Adam's mean, or SGD's momentum buffer
    second: Tensor  # Adam's mean square
    count: int = 0  # updates applied so far


@dataclass(eq=False)
class BuiltinOptimizer:
    """The arithmetic of torch.optim's Adam, AdamW or SGD (no dampening, no Nesterov).

    As there, a parameter that gets no gradient is left alone: no decay, and its count stands still.
    """

    rule: str  # "adam", "adamw" or "sgd"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    momentum: float = 0.0
    slots: dict[str, Slot] = field(default_factory=dict)  # by the names of model.named_parameters()

    @property
    def keeps_mean(self) -> bool:
        return self.rule != "sgd" or self.momentum > 0


def groups_of(*optimizers: Any) -> list[dict[str, Any]]:
    return [group for each in optimizers for group in each.param_groups]


def stepped_by(*optimizers: Any) -> list[Tensor]:
    return [parameter for group in groups_of(*optimizers) for parameter in group["params"]]


@dataclass(frozen=True)
class Needs:
    """What the user's own optimisers need beyond a bare `step()`."""

    closures: tuple[bool, ...]  # for each of them
    graph: bool  # gradients that can be differentiated again
    exact: bool = False  # PyTorch's own first gradient


@dataclass(frozen=True)
class Loss:
    """The user's loss with the values of the keywords that it names: grid values, a teacher, the seed."""

    function: Callable[..., Tensor]
    keywords: dict[str, Any] = field(default_factory=dict)
    takes_progress: bool = False
    precision: Precision = "fp32"

    @property
    def where(self) -> str:
        """The user's line, for a message that has no closer one."""
        return definition_line(self.function)

    def __call__(self, model: nn.Module, batch: tuple[Tensor, ...], progress: Tensor | None) -> Tensor:
        clock = {"progress": progress} if self.takes_progress else {}
        with rounding(self.precision):
            return self.function(model, *batch, **clock, **self.keywords)


@dataclass(frozen=True)
class Hook:
    """The user's `after_step`, with the values of the keywords that it names."""

    function: Callable[..., Any]
    handle: Any  # the run, as the user sees it
    takes_handle: bool  # as its first argument, in place of the model
    keywords: dict[str, Any]

    def __call__(self) -> None:
        step = {"step": self.handle.step - 1} if "step" in self.keywords else {}
        with torch.no_grad(), reported(self.function):
            self.function(self.handle if self.takes_handle else self.handle.model, **self.keywords | step)


@dataclass(eq=False)
class RunState:
    seed: int
    key: int  # 64 bits: with the step, it fixes the random draws of the native engine
    model: nn.Module  # trained in the modes that it is in; engines never call train() or eval()
    data: tuple[Tensor, ...]  # contiguous, equally long, shared between runs: never written to
    loss: Loss
    order: BatchOrder
    optimizer: BuiltinOptimizer | list[Any]  # a list holds the user's own torch.optim.Optimizer objects
    steps: int  # the budget, which `progress` refers to; a procedure may train past it
    clip: float | None = None  # as clip_grad_norm_: gradients are scaled by min(1, clip / (norm + 1e-6))
    step: int = 0
    losses: list[float] = field(default_factory=list)
    diverged: bool = False
    needs: Needs | None = None  # unknown until the user's own optimisers have taken a step
    compiled: Any = None  # what the admitting engine keeps; a fork starts without it
    # The tensors that its plans took for constants, each with what it held.
    sources: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    schedulers: Any = None  # the Schedulers that came with the user's optimisers
    lr_factors: np.ndarray | None = None  # by step: what schedulers come to, for a built-in optimiser
    hook: Hook | None = None  # only while the run trains
    update: Any = None  # the RecordedUpdate that a fast engine takes in place of the optimisers and the hook

    @property
    def device(self) -> torch.device:
        return self.data[0].device

    @property
    def epochs(self) -> int:
        """Those that the budget begins."""
        return -(-self.steps // self.order.steps_per_epoch)

    @property
    def own_optimizers(self) -> list[Any]:
        return self.optimizer if isinstance(self.optimizer, list) else []

    @property
    def has_own_update(self) -> bool:
        """Whether the user's code runs between two gradients."""
        return self.hook is not None or isinstance(self.optimizer, list)

    @property
    def needs_unknown(self) -> bool:
        return isinstance(self.optimizer, list) and self.needs is None

    @property
    def needs_graph(self) -> bool:
        return self.needs is not None and self.needs.graph

    def after_update(self) -> None:
        """What follows the optimisers, once `step` counts the step that they took."""
        if self.schedulers is not None:
            self.schedulers.step(self.step)
        if self.hook is not None:
            self.hook()

    def batch(self, step: int | None = None) -> tuple[Tensor, ...]:
        """A copy of the rows of the given step, by default the next."""
        return self.rows(self.order.indices(self.step if step is None else step))

    def rows(self, indices: np.ndarray) -> tuple[Tensor, ...]:
        index = torch.from_numpy(indices).to(self.device)
        return tuple(column.index_select(0, index) for column in self.data)

    def progress(self, step: Any) -> Any:
        """0 at the first step and 1 from the budget's last on, for one step or an array of steps."""
        return np.minimum(step / max(self.steps - 1, 1), 1.0)

    def compute_loss(self, batch: tuple[Tensor, ...], step: int | None = None) -> Tensor:
        """The loss in plain PyTorch, with the progress of the given step, by default the next."""
        progress = None
        if self.loss.takes_progress:
            fraction = self.progress(self.step if step is None else step)
            progress = torch.tensor(fraction, dtype=torch.float32, device=batch[0].device)
        return self.loss(self.model, batch, progress)
