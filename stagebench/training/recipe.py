"""What to train, and how the values of a config reach the functions that name them."""

import contextlib
import difflib
import inspect
import itertools
import math
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stagebench.user_code import definition_line
from stagebench_kernels.errors import InputError

ENGINES = ("eager", "vmap", "native", "compiled")
PRECISIONS = ("fp32", "bf16")
MOST_RUNS = 1_000_000
OPTIMIZER_KEYS = {"adam": ("betas", "beta2", "eps"), "adamw": ("betas", "beta2", "eps"), "sgd": ("momentum",)}
_RESERVED_KEYS = ("seed", "progress", "step", "steps", "run", "model")
_STOCK_LOSSES = ("torch.nn.modules.loss", "torch.nn.functional", "torch._C._nn")
_EXTRA_KEYS = ("data", "source")


class Job(NamedTuple):
    config: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class Recipe:
    """Everything about a set of runs but their configs and seeds.

    After its positional arguments, each function gets by keyword whatever it names among the config's keys,
    `seed`, and `extras`.
    """

    make_model: Callable[..., Any]  # ()
    data: Any  # a tuple of tensors or arrays, or a function (seed) that returns one
    loss: Callable[..., Any]  # (model, *batch); may name `progress`
    epochs: int = 10
    batch_size: int = 64
    shuffle: bool = True
    # "adam", "adamw", "sgd", a torch.optim.Optimizer class, or (model) -> optimisers and their schedulers
    optimizer: str | Callable[..., Any] = "adam"
    # (model) -> [{"params": [...], "lr": ..., "wd": ...}] for a built-in optimiser; the rest get the config's
    groups: Callable[..., Any] | None = None
    schedule: Callable[..., float] | None = None  # (step, steps) -> lr factor
    # (model), or (run) if it is so named; may name `run`, `step` and `steps`. Called without gradients.
    after_step: Callable[..., Any] | None = None
    procedure: Callable[..., Any] | None = None  # (run), a `Handle`; without one, a run trains its epochs
    precision: str = "fp32"  # "bf16" rounds the operands of the loss's matrix products and convolutions
    steps: int | None = None  # the budget, in place of `epochs`

    # The rest is for the runner, and is trusted to leave the loss's behaviour alone.
    extras: Callable[[int], Mapping[str, Any]] | None = None  # (seed) -> more keywords on offer
    initialise: Callable[[Any, Job], None] | None = None  # (new model, job); may reseed and draw freely
    # (handle) at each interval, and where a run ends within one, with `handle.evaluated` in evaluation mode
    # and no gradients. It may reseed and draw freely. What it returns is appended to `observations`.
    observe: Callable[[Any], Any] | None = None
    # The interval in steps, by default an epoch; or (handle) -> the next step at which to observe.
    observe_every: int | Callable[[Any], int] | None = None

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        if self.steps is not None:
            check_count("steps", self.steps)
        if self.observe_every is not None and not callable(self.observe_every):
            check_count("observe_every", self.observe_every)
        if self.precision not in PRECISIONS:
            raise InputError(f"unknown precision {self.precision!r}: use {' or '.join(PRECISIONS)}")
        if not callable(self.optimizer) and self.optimizer not in tuple(OPTIMIZER_KEYS):
            choices = ", ".join(OPTIMIZER_KEYS)
            raise InputError(
                f"unknown optimizer {self.optimizer!r}: use {choices} or a function of the model"
            )
        if self.groups is not None and callable(self.optimizer):
            raise InputError(
                "groups is for the built-in optimisers; give your own optimiser its groups itself"
            )
        for name in ("make_model", "loss", "groups", "schedule", "after_step", "procedure"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name in ("make_model", "loss")):
                raise InputError(f"{name} must be a function, not {type(value).__name__}")
        check_takes_model("loss", self.loss)
        if hasattr(self.make_model, "parameters") and not isinstance(self.make_model, type):
            raise InputError("make_model must be a function that builds a model, not the model itself")

    @property
    def intervenes(self) -> bool:
        """Whether a hook or a procedure runs. It may hold on to an optimiser, say through a scheduler."""
        return self.after_step is not None or self.procedure is not None

    @property
    def update_line(self) -> str:
        """Where the user defined what follows a gradient."""
        return definition_line(self.after_step) or definition_line(self.optimizer)

    def keys(self, columns: int | None = None) -> set[str]:
        """The keys that a config may have. `columns` is the number of tensors in a batch, if it is known."""
        columns = columns or (len(self.data) if isinstance(self.data, tuple | list) else 1)
        functions = [
            (self.make_model, 0),
            (self.data, 1),
            (self.loss, 1 + columns),
            (self.optimizer, 1),
            (self.groups, 1),
            (self.schedule, 2),
            (self.after_step, 1),
            (self.procedure, 1),
        ]
        keys = {"lr", "wd", "clip"}
        keys.update(OPTIMIZER_KEYS[self.optimizer] if isinstance(self.optimizer, str) else ())
        keys.update(*(keyword_names(function, given) for function, given in functions if callable(function)))
        if isinstance(self.optimizer, type) and "betas" in keyword_names(self.optimizer, 1):
            keys.add("beta2")
        return keys.difference(_RESERVED_KEYS, _EXTRA_KEYS if self.extras else ())

    def check(self, configs: Iterable[Mapping[str, Any]], columns: int | None = None) -> None:
        """Refuses a key that nothing takes, and an optimiser setting that makes no sense."""
        keys = self.keys(columns)
        for config in configs:
            for key, value in config.items():
                if key not in keys:
                    close = difflib.get_close_matches(str(key), keys, n=1)
                    hint = f" Did you mean {close[0]!r}?" if close else ""
                    valid = ", ".join(sorted(keys))
                    raise InputError(f"nothing takes the grid key {key!r}; valid keys: {valid}.{hint}")
                if key in ("lr", "wd") or (key == "clip" and value not in (None, math.inf)):
                    check_rate(key, value)
                if key == "clip" and value == 0:
                    raise InputError("clip=0 would erase every gradient; None turns clipping off")


def listed(values: Any, what: str) -> list[Any]:
    """A single value is a list of one. Stops at the limit, as a generator can hold more than memory does."""
    if hasattr(values, "tolist"):
        values = (values[: MOST_RUNS + 1] if getattr(values, "ndim", 0) else values).tolist()
    if not isinstance(values, Iterable) or isinstance(values, str):
        return [values]
    if len(found := list(itertools.islice(values, MOST_RUNS + 1))) > MOST_RUNS:
        raise InputError(f"there are too many {what}: one call trains {MOST_RUNS:,} runs at most")
    return found


def axes_of(grid: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    if grid is not None and not isinstance(grid, Mapping):
        raise InputError(f"grid must map each key to its values, as in {{'lr': [0.001, 0.01]}}, not {grid!r}")
    axes = {key: listed(values, f"values for {key!r} in the grid") for key, values in (grid or {}).items()}
    for key, values in axes.items():
        if not values:
            raise InputError(f"the grid has no value for {key!r}")
    return axes


def expand_grid(grid: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Every combination, the last key varying fastest."""
    axes = axes_of(grid)
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def check_takes_model(role: str, function: Any) -> None:
    """PyTorch's own losses take a prediction, where ours take the model."""
    if (getattr(function, "__module__", None) or "").startswith(_STOCK_LOSSES):
        raise InputError(
            f"a {role} is called with the model and a batch, not with a prediction: "
            f"write {role}=lambda model, x, y: F.l1_loss(model(x), y), with the function of your choice"
        )


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_rate(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(value)


_signatures: weakref.WeakKeyDictionary[Any, tuple[inspect.Parameter, ...]] = weakref.WeakKeyDictionary()


def parameters_of(function: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    with contextlib.suppress(KeyError, TypeError):
        return _signatures[function]
    try:
        is_module = hasattr(function, "forward") and not isinstance(function, type)
        signature = inspect.signature(getattr(function, "forward") if is_module else function)  # noqa: B009
    except ValueError:  # some built-in functions have none
        return ()
    parameters = tuple(signature.parameters.values())
    with contextlib.suppress(TypeError):
        _signatures[function] = parameters
    return parameters


def keyword_names(function: Callable[..., Any], given: int) -> list[str]:
    """The names that the function can still take after `given` positional arguments."""
    return [
        parameter.name
        for position, parameter in enumerate(parameters_of(function))
        if parameter.kind is parameter.KEYWORD_ONLY
        or (parameter.kind is parameter.POSITIONAL_OR_KEYWORD and position >= given)
    ]


def named_by(function: Callable[..., Any], given: int, offered: Mapping[str, Any]) -> dict[str, Any]:
    return {name: offered[name] for name in keyword_names(function, given) if name in offered}


def call_with(function: Callable[..., Any], offered: Mapping[str, Any], *arguments: Any) -> Any:
    """Calls the function with the arguments, and with those of the offered keywords that it names."""
    return function(*arguments, **named_by(function, len(arguments), offered))
