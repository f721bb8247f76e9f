"""A track: the data of a study, with the loss and the metric that go with it."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NoReturn, Self

import torch

from stagebench.training.recipe import check_takes_model
from stagebench.training.run import as_tensor
from stagebench_kernels.errors import InputError

SEALED = (
    "training never sees the test split, or the verdict would mean nothing: use data.train or data.validation"
)


@dataclass(frozen=True, eq=False)
class Splits:
    """One seed's data. Each split is a tuple of tensors with one row per sample; NumPy arrays are converted.

    `classes` is the number of classes where the targets are labels. `info` holds whatever else models and
    signatures should know, such as the structure that a generator planted.

    `test_groups` is None where the test rows are independent. Otherwise it has an integer for each test row,
    the same for rows that vary together: one subject's, copies of a row, a stretch of a text or of time.
    `validation_groups` says the same of the validation rows, which only a campaign needs to know.
    """

    train: tuple[torch.Tensor, ...]
    validation: tuple[torch.Tensor, ...]
    test: tuple[torch.Tensor, ...]
    _: KW_ONLY
    classes: int | None = None
    info: Mapping[str, Any] = field(default_factory=dict)
    test_groups: torch.Tensor | None = None
    validation_groups: torch.Tensor | None = None

    def __post_init__(self) -> None:
        for split in ("train", "validation", "test"):
            object.__setattr__(self, split, _checked(split, getattr(self, split)))
            if (groups := getattr(self, name := f"{split}_groups", None)) is not None:
                object.__setattr__(self, name, _checked_groups(split, groups, len(getattr(self, split)[0])))

    @property
    def inputs(self) -> int:
        """The size of the last dimension of the first tensor."""
        return _width(self.train[0])

    @property
    def outputs(self) -> int:
        """How many numbers a model predicts: one per class, or one per column of the second tensor."""
        if self.classes is not None:
            return self.classes
        if isinstance(self.test, _Sealed) and self.test.outputs is not None:
            return self.test.outputs
        if len(self.train) < 2:
            raise InputError("`outputs` needs targets, but the training split has only one tensor")
        if self.train[1].is_floating_point():
            return _width(self.train[1])
        return 1 + max(int(split[1].max()) for split in (self.train, self.validation, self.test))

    @property
    def has_labels(self) -> bool:
        """Whether the second tensor looks like a classifier's targets: whole numbers, and no mask."""
        if len(self.train) < 2 or len(self.test) < 2 or (labels := self.test[1]).dtype is not torch.int64:
            return False
        return (
            labels.ndim == 1 or bool((labels > 1).any()) or (self.classes is not None and len(self.test) == 2)
        )

    def for_training(self) -> Self:
        """A copy whose test split cannot be read."""
        sealed, outputs = copy.copy(self), None
        with contextlib.suppress(InputError, IndexError):
            outputs = self.outputs
        vars(sealed).update(test=_Sealed(outputs), test_groups=None)
        return sealed


@dataclass(frozen=True)
class _Sealed:
    """Stands for a test split, and keeps the one thing about it that a model's shape may need."""

    outputs: int | None

    def _refuse(self, *index: Any) -> NoReturn:
        raise InputError(SEALED)

    __iter__ = __getitem__ = __len__ = _refuse


@dataclass(frozen=True, eq=False)
class Track:
    """Data, and how a model is trained and scored on it.

    data: fixed `Splits`, or a function of the seed that returns them. The function's other keywords, which
        need defaults, are settings that `--set` can change. The global random generators are seeded for it.
    loss: `loss(model, *batch)`, a scalar tensor; an arm may bring its own.
    metric: `metric(model, *split)`, a number, on a whole split in evaluation mode. The default is `loss`.
    constant: `constant(splits)`, the test metric of the best constant prediction; it exposes a collapsed arm.
    side_metrics: what a ready-made track reports beside its metric, wherever the model suits them.
    metric_guards: whether `metric` refuses a model that cheats, and so is called even if a study replaces it.
    """

    name: str
    data: Splits | Callable[..., Splits]
    loss: Callable[..., torch.Tensor]
    _: KW_ONLY
    metric: Callable[..., torch.Tensor | float] | None = None
    metric_name: str = "loss"
    higher_is_better: bool = False
    constant: Callable[[Splits], float] | None = None
    side_metrics: Mapping[str, Callable[..., torch.Tensor | float]] = field(default_factory=dict)
    metric_guards: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.data, Splits) and not callable(self.data):
            raise InputError(
                f"a track's data is Splits(train, validation, test) or a function of the seed that returns "
                f"them, not a {type(self.data).__name__}"
            )
        if not callable(self.loss):
            raise InputError(f"a track's loss is a function loss(model, x, y), not {self.loss!r}")
        if self.higher_is_better not in (True, False):  # any text would count as true
            raise InputError(f"higher_is_better must be True or False, not {self.higher_is_better!r}")
        if not isinstance(self.metric_name, str):
            raise InputError(f"a track's metric_name is text, not {self.metric_name!r}")
        check_takes_model("loss", self.loss)
        check_takes_model("metric", self.metric)


def _width(tensor: torch.Tensor) -> int:
    return tensor.shape[-1] if tensor.ndim > 1 else 1


def _checked(split: str, columns: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    if not isinstance(columns, tuple | list) or not columns:
        raise InputError(f"the {split} split must be a tuple of tensors, such as (x, y)")
    tensors = tuple(_finite_tensor(f"tensor {i} of the {split} split", c) for i, c in enumerate(columns))
    rows = [len(tensor) for tensor in tensors]
    if len(set(rows)) > 1:
        raise InputError(f"the tensors of the {split} split differ in their number of rows: {rows}")
    if rows[0] == 0:
        raise InputError(f"the {split} split is empty")
    return tensors


def _checked_groups(split: str, given: Any, rows: int) -> torch.Tensor:
    groups = as_tensor(given, f"{split}_groups")
    if groups.shape != (rows,) or groups.is_floating_point() or groups.is_complex():
        raise InputError(
            f"{split}_groups needs one integer for each of the {rows:,} {split} rows, but has the type "
            f"{groups.dtype} and the shape {list(groups.shape)}"
        )
    return groups.to("cpu", torch.int64)


def _finite_tensor(what: str, column: Any) -> torch.Tensor:
    values = as_tensor(column, what)
    # The extremes show any NaN or infinity, and take no copy of the data.
    if values.is_floating_point() and values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        where = (~values.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{what} has the value {values[tuple(where)].item()} at index {where}")
    return values
