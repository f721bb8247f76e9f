"""What `item()` gives while code is recorded: a stand-in for a float that the data decides.

Arithmetic on it becomes calls of `in_python`, which a recorder takes like any other. Python that needs its
value is refused, unless the recorder can turn that into a condition.
"""

import builtins
import functools
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ...modes import leaves, mapped
from ..ops.python_floats import FUNCTIONS

# The code between a call and its recorder.
_INNER = str(Path(__file__).parent), torch.overrides.__file__


def in_python(function: str, *operands: Any, dtype: torch.dtype = torch.float64) -> Tensor:
    """One of FUNCTIONS, on numbers and on tensors of one element."""
    if has_torch_function(operands):
        return handle_torch_function(in_python, operands, function, *operands, dtype=dtype)
    value = FUNCTIONS[function](*map(float, operands))
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype)


def value_needed(number: Tensor) -> Any:
    """Every recorder refuses this call."""
    if has_torch_function((number,)):
        return handle_torch_function(value_needed, (number,), number)
    return number.item()


class Measured:
    """No subclass of float, which C code would read unnoticed."""

    __slots__ = ("tensor",)
    __array_ufunc__ = None

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # a double without axes

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(name)
        return getattr(value_needed(self.tensor), name)

    def __bool__(self) -> bool:
        return self != 0

    def __pos__(self, memo: Any = None) -> "Measured":
        return self

    __copy__ = __deepcopy__ = __pos__

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> Any:
        """Its presence lets PyTorch accept the number, and pass the call on to the recorder."""
        return NotImplemented


def _computed(function: str, *operands: Any) -> Any:
    if not all(isinstance(x, float | int | np.integer) for x in operands):
        return NotImplemented
    tensors = [x.tensor if type(x) is Measured else x for x in operands]
    if function in ("lt", "le", "eq", "ne"):
        return bool(in_python(function, *tensors, dtype=torch.bool))
    return Measured(in_python(function, *tensors))


def _method(function: str, order: int = 1) -> Callable[..., Any]:
    return lambda *operands: _computed(function, *operands[::order])


def _on_value(name: str) -> Callable[..., Any]:
    return lambda number, *others: getattr(value_needed(number.tensor), name)(*others)


for _name in ("neg", "abs", "add", "sub", "mul", "truediv", "pow", "lt", "le", "eq", "ne"):
    setattr(Measured, f"__{_name}__", _method(_name))
for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Measured, f"__r{_name}__", _method(_name, order=-1))
for _name, _mirrored in (("gt", "lt"), ("ge", "le")):
    setattr(Measured, f"__{_name}__", _method(_mirrored, order=-1))
for (
    _name
) in "float int hash str repr format round floor ceil trunc floordiv rfloordiv mod rmod divmod".split():  # noqa: SIM905
    setattr(Measured, f"__{_name}__", _on_value(f"__{_name}__"))


def with_tensors(function: Any, args: Any, kwargs: Any, call: Callable[..., Tensor]) -> tuple[Any, Any, Any]:
    """The same PyTorch call, with a tensor for each Measured. `call` records a call.

    Raises NotImplementedError.
    """
    if function is torch.tensor and type(args[0]) is Measured:
        function, kwargs = Tensor.to, kwargs | {"copy": True}
    types = {x.dtype for x in leaves((args, kwargs), Tensor)}.union(leaves((args, kwargs), torch.dtype))
    if types - {torch.float32, torch.float64, torch.bool} and torch.float32 not in types:
        raise NotImplementedError(f"a number that varies meets a tensor in {types.pop()}")
    if torch.float64 in types:
        return function, *mapped(lambda x: x.tensor if type(x) is Measured else x, (args, kwargs))
    narrowed = functools.partial(call, in_python, "float", dtype=torch.float32)
    return function, *mapped(lambda x: narrowed(x.tensor) if type(x) is Measured else x, (args, kwargs))


def _extreme(original: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*items: Any, **options: Any) -> Any:
        if options or not items:
            return original(*items, **options)
        items = tuple(items[0]) if len(items) == 1 else items
        if Measured not in map(type, items) or not all(isinstance(x, float | int) for x in items):
            return original(items)
        return functools.reduce(pair, items)

    def pair(a: Any, b: Any) -> Any:
        return _computed(original.__name__, a, b) if Measured in (type(a), type(b)) else original(a, b)

    return extreme


def _following(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: Any, **options: Any) -> Any:
        if options or Measured not in map(type, operands) or len(operands) != 1 + (name in ("pow", "hypot")):
            return original(*operands, **options)
        return _TESTS[name](*operands) if name in _TESTS else _computed(name, *operands)

    return function


_TESTS: dict[str, Callable[..., Any]] = {
    "fabs": lambda x: abs(x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}


class _Conversion(type):
    """For a class that takes the place of `float`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Measured:
            return args[0]
        if len(args) == 1 and isinstance(args[0], Tensor):
            if args[0].is_floating_point():
                return args[0].item()
            rounded = args[0].float()
            return rounded.item() + (args[0].long() - rounded.long()).float().item()
        return vars(cls)["otherwise"](*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, float)


class Reading:
    """What the recordings of some code have shown of how it reads floats from tensors."""

    def __init__(self) -> None:
        self.has_begun = False
        self._scopes: list[dict[str, Any]] = []  # the globals of code that calls `float` on what varies

    @property
    def known(self) -> int:
        """Where a recording that failed has added to this, the next may succeed."""
        return self.has_begun + len(self._scopes)

    def note_conversion(self, skipping: str = __file__) -> None:
        """`float` must give a real number, so only a stand-in for `float` itself can avoid that."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if code.co_name != "__torch_function__" and not code.co_filename.startswith((*_INNER, skipping)):
                if "float" in code.co_names and all(x is not frame.f_globals for x in self._scopes):
                    self._scopes.append(frame.f_globals)
                    self.has_begun = True
                return

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Inside, `float`, `max`, `min` and `math` take a Measured without asking for its value."""
        with ExitStack() as stack:
            if self.has_begun:
                names = [name for name in (*FUNCTIONS, *_TESTS) if hasattr(math, name)]
                stack.enter_context(
                    _replaced(vars(math), {x: _following(x, getattr(math, x)) for x in names})
                )
                stack.enter_context(_replaced(vars(builtins), {x.__name__: _extreme(x) for x in (max, min)}))
            for scope in self._scopes:
                if isinstance(base := scope.get("float", float), type):
                    conversion = _Conversion("float", (float,), {"otherwise": base})
                    stack.enter_context(_replaced(scope, {"float": conversion}))
            yield


@contextmanager
def _replaced(scope: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    before = {name: scope[name] for name in values if name in scope}
    scope.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del scope[name]
        scope.update(before)
