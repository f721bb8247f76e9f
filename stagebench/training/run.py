"""The state of one run. Every engine advances it in place, so a run can move from one engine to another."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagebench.training.checks.mistakes import reported
from stagebench.training.guard.reach import Opaque
from stagebench.user_code import definition_line
from stagebench_kernels import _native
from stagebench_kernels.errors import InputError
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
    counter: np.ndarray = field(default_factory=lambda: np.zeros((), np.int64))

    @property
    def count(self) -> int:
        """The updates so far."""
        return int(self.counter)

    @count.setter
    def count(self, count: int) -> None:
        self.counter[...] = count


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
    def settings(self) -> tuple[Any, ...]:
        return self.rule, self.betas, self.eps, self.momentum

    @property
    def keeps_mean(self) -> bool:
        return self.rule != "sgd" or self.momentum > 0


def tensor_tables(model: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Where its layers keep their parameters and buffers. A tied weight has several entries."""
    tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    return [(table, name, each) for table in tables for name, each in table.items() if each is not None]


def registered(model: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, each once."""
    return list({id(each): each for _, _, each in tensor_tables(model)}.values())


def groups_of(*optimizers: Any) -> list[dict[str, Any]]:
    return [group for each in optimizers for group in each.param_groups]


def stepped_by(*optimizers: Any) -> list[Tensor]:
    return [parameter for group in groups_of(*optimizers) for parameter in group["params"]]


@dataclass(eq=False)
class Schedulers:
    """The learning-rate schedulers that came with the user's optimisers."""

    members: list[Any]
    intervals: list[int]  # for each, the steps from one of its calls to the next

    def step(self, taken: int) -> None:
        """Sets the rates that follow so many steps."""
        for each, interval in zip(self.members, self.intervals, strict=True):
            if taken % interval == 0:
                with reported(each.step):
                    each.step()

    def catch_up(self, taken: int) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped in between
            for step in range(taken):
                self.step(step + 1)


@dataclass(frozen=True)
class Needs:
    """What the user's own optimisers need beyond a bare `step()`."""

    closures: tuple[bool, ...]  # for each of them
    graph: bool  # gradients that can be differentiated again
    rewinds: bool = False  # one with a closure sets PyTorch's generator, as it would to repeat a dropout mask


class Losses(list[float], Opaque):
    """A run's losses so far. A fast engine adds many at once, so code that can read them is not recorded."""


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
    data: tuple[Tensor, ...]  # contiguous, equally long, shared between runs
    loss: Loss
    order: BatchOrder
    optimizer: BuiltinOptimizer | list[Any]  # a list holds the user's own torch.optim.Optimizer objects
    steps: int  # the budget, which `progress` refers to; a procedure may train past it
    clip: float | None = None  # as clip_grad_norm_: gradients are scaled by min(1, clip / (norm + 1e-6))
    step: int = 0
    losses: Losses = field(default_factory=Losses)
    diverged: bool = False
    needs: Needs | None = None  # unknown until the user's own optimisers have taken a step
    compiled: Any = None  # what the selected engine keeps; a fork starts without it
    schedulers: Schedulers | None = None
    hook: Hook | None = None  # only while the run trains
    update: Any = None  # the RecordedUpdate that a fast engine takes in place of the optimisers and the hook
    # Tensor attributes of layers that each step sets without reading them, such as a pruned layer's `weight`.
    computed: Sequence[tuple[dict[str, Any], str]] = ()

    @property
    def device(self) -> torch.device:
        return self.data[0].device

    @property
    def data_writes(self) -> int:
        """Grows when the user's code writes to the data, as self-training does to its labels."""
        return sum(column._version for column in self.data if not column.is_inference())

    @property
    def epochs(self) -> int:
        """Those that the budget begins."""
        return -(-self.steps // self.order.steps_per_epoch)

    @property
    def own_optimizers(self) -> list[Any]:
        return self.optimizer if isinstance(self.optimizer, list) else []

    @property
    def builtin(self) -> BuiltinOptimizer | None:
        """What a fast engine fuses: the run's optimiser, or a recorded update's stand-in for the user's."""
        return (self.update and self.update.fused) if isinstance(self.optimizer, list) else self.optimizer

    @property
    def slots(self) -> dict[str, Slot]:
        return self.builtin.slots if self.builtin else {}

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

    def fused_factors(self, lr_factors: np.ndarray) -> np.ndarray:
        """For the next steps, the factor on each slot's `lr`. A recorded update puts its rate here."""
        return (
            self.update.table(lr_factors).numbers[:, 0] if self.update and self.update.fused else lr_factors
        )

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

    def clock(self, step: int | None = None) -> Tensor | None:
        """What the loss gets as `progress` at the given step, by default the next."""
        if not self.loss.takes_progress:
            return None
        fraction = self.progress(self.step if step is None else step)
        return torch.tensor(fraction, dtype=torch.float32, device=self.device)

    def compute_loss(self, batch: tuple[Tensor, ...], step: int | None = None) -> Tensor:
        """In plain PyTorch."""
        return self.loss(self.model, batch, self.clock(step))


def as_columns(data: Any, device: torch.device) -> tuple[Tensor, ...]:
    """Contiguous tensors of one length. NumPy's floats become PyTorch's default type, its integers int64."""
    data = getattr(data, "tensors", data)  # a TensorDataset
    if isinstance(data, Tensor | np.ndarray):
        data = (data,)
    if not isinstance(data, tuple | list) or not data:
        raise InputError(f"the data must be a tuple of tensors, such as (x, y), not {_describe(data)}")
    columns = tuple(
        as_tensor(column, f"data[{index}]").to(device).contiguous() for index, column in enumerate(data)
    )
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise InputError(f"the data's tensors must have the same number of rows, but have {lengths}")
    if not lengths[0]:
        raise InputError("the data has no rows")
    return columns


def as_tensor(column: Any, what: str) -> Tensor:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        dtype = {"b": torch.bool, "f": torch.get_default_dtype()}.get(column.dtype.kind, torch.int64)
        column = torch.from_numpy(np.array(column, order="C")).to(dtype)
    if not isinstance(column, Tensor) or column.dim() == 0:
        raise InputError(f"{what} must be a tensor or numeric array of rows, not {_describe(column)}")
    return column.detach()


def _describe(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"one of type {value.dtype} and shape {list(value.shape)}"
    return "an empty one" if isinstance(value, tuple | list) and not value else type(value).__name__
