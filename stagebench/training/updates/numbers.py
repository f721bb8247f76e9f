"""Python numbers that change by step. Their arithmetic is logged as a formula, which serves for any step."""

import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stagebench.training.guard.watch import Refused
from stagebench.user_code import user_line

Node = tuple[int, Callable[..., Any], int, int | None]  # result, function, and one or two arguments


def is_number(value: Any) -> bool:
    return type(value) in (int, float, np.float64, np.float32, np.int64)


def _require(found: Any, expected: Any) -> None:
    if found != expected:
        raise ValueError


def _call(number: Any, method: str) -> Any:
    return getattr(number, method)()


@dataclass(frozen=True)
class Formula:
    """One branch of an update's Python. Cells hold the step, the lr factor, and what the update keeps."""

    text: str  # of the constants
    reads: tuple[tuple[int, int], ...]  # (value, cell)
    nodes: tuple[Node, ...]
    columns: tuple[int, ...]  # the values that tensors take
    writes: tuple[tuple[int, int], ...]  # (cell, value)
    constants: tuple[Any, ...] = field(compare=False)  # for each value

    def __hash__(self) -> int:
        return hash((self.text, len(self.nodes)))  # a string keeps its hash

    def apply(self, cells: list[Any]) -> list[float] | None:
        """The columns, with the cells updated; or None, if the Python would take another branch."""
        values = list(self.constants)
        for value, cell in self.reads:
            values[value] = cells[cell]
        try:
            for result, function, first, second in self.nodes:
                values[result] = (
                    function(values[first]) if second is None else function(values[first], values[second])
                )
        except (ArithmeticError, LookupError, ValueError, TypeError):
            return None
        for cell, value in self.writes:
            cells[cell] = values[value]
        return [values[value] for value in self.columns]


class Log:
    """A formula in the making."""

    def __init__(self) -> None:
        self.pinned: str | None = None  # the line that took a number's value, so that it fits no other step
        self._constants: list[Any] = []
        self._reads: list[tuple[int, int]] = []
        self._nodes: list[Node] = []
        self._columns: dict[int, int] = {}
        self._known: dict[Any, Number] = {}

    def read(self, cell: int, value: Any) -> "Number":
        self._reads.append((len(self._constants), cell))
        return self._new(value)

    def number(self, value: Any) -> "Number":
        if type(value) is Number:
            return value
        if (key := repr(value)) not in self._known:
            self._known[key] = self._new(value, constant=value)
        return self._known[key]

    def apply(self, function: Callable[..., Any], *arguments: Any) -> "Number":
        first, *rest = operands = list(map(self.number, arguments))
        key = function, first._index, rest[0]._index if rest else None
        if key not in self._known:
            try:
                result = self._new(function(*[each._value for each in operands]))
            except Exception as error:
                raise Refused(f"its arithmetic raises {type(error).__name__}") from None
            self._known[key] = result
            self._nodes.append((result._index, *key))
        return self._known[key]

    def decide(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The plain result. The formula then holds only at steps that give the same."""
        result = self.apply(function, *arguments)
        self.apply(_require, result, result._value)
        return result._value

    def result(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Logged if it is a number, and else decided."""
        result = self.apply(function, *arguments)
        return result if is_number(result._value) else self.decide(function, *arguments)

    def column(self, number: Any) -> int:
        if type(plain(number)) is not float:
            number = self.apply(float, number)
        return self._columns.setdefault(self.number(number)._index, len(self._columns))

    def formula(self, writes: dict[int, Any]) -> Formula:
        stores = tuple([(cell, self.number(value)._index) for cell, value in writes.items()])
        parts = tuple(self._reads), tuple(self._nodes), tuple(self._columns), stores
        return Formula(repr(self._constants), *parts, tuple(self._constants))

    def _new(self, value: Any, constant: Any = None) -> "Number":
        self._constants.append(constant)
        return Number(self, len(self._constants) - 1, value)


class Number:
    """No subclass of float, which C code would read unnoticed."""

    __slots__ = ("_index", "_log", "_value")

    def __init__(self, log: Log, index: int, value: Any) -> None:
        self._log, self._index, self._value = log, index, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._log.decide(type, self)

    def __getattr__(self, name: str) -> Any:
        """What the number has, such as `is_integer`. A probe for a special method must find none."""
        if name.startswith("_") or not hasattr(self._log.decide(type, self), name):
            raise AttributeError(name)
        if not callable(getattr(self._value, name)):
            return self._log.result(getattr, self, name)
        return lambda *args, **kwargs: (
            getattr(pin(self), name)(*args, **kwargs)
            if args or kwargs
            else self._log.result(_call, self, name)
        )

    def __bool__(self) -> bool:
        return self._log.decide(bool, self)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, divisor), operator.mod(self, divisor)

    def __copy__(self, memo: Any = None) -> "Number":
        return self

    __deepcopy__ = __copy__

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
        if method != "__call__" or options or not _are_numbers(arguments):
            return NotImplemented
        return self._log.apply(ufunc, *arguments)

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> Any:
        """Its presence lets PyTorch accept the number, and pass the call on to the tape's recorder."""
        return NotImplemented


def pin(number: Number) -> Any:
    """Its value. The formula then holds only at steps where it has the same."""
    number._log.pinned = user_line()
    return number._log.decide(operator.pos, number)


def plain(value: Any) -> Any:
    return value._value if type(value) is Number else value


def _are_numbers(values: Sequence[Any]) -> bool:
    return len(values) <= 2 and all(issubclass(type(each), Number | numbers.Number) for each in values)


def _method(function: Callable[..., Any], use: Callable[..., Any], order: int = 1) -> Callable[..., Any]:
    def method(*arguments: Any) -> Any:
        known = _are_numbers(arguments)
        return use(arguments[0]._log, function, *arguments[::order]) if known else NotImplemented

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(number: Number, *options: Any) -> Any:
        return function(pin(number), *options)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "lshift", "rshift"):
    _function = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _method(_function, Log.apply))
    setattr(Number, f"__r{_name}__", _method(_function, Log.apply, order=-1))
for _function in (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _method(_function, Log.apply))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name), Log.decide))
for _function in (float, int, operator.index, hash, str, repr, format):
    setattr(Number, f"__{_function.__name__}__", _pinning(_function))


def logging(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, but logged where it gets a Number."""

    def logged(*arguments: Any, **options: Any) -> Any:
        logs = [each._log for each in arguments if type(each) is Number]
        if options or not logs or not _are_numbers(arguments):
            return function(*arguments, **options)
        return logs[0].result(function, *arguments)

    return logged


_MATH = "sqrt pow exp expm1 log log1p log2 log10 sin cos tan tanh atan erf fabs hypot isnan isinf isfinite"
LOGGED = {function: logging(function) for function in (getattr(math, name) for name in _MATH.split())}


@contextmanager
def logging_math() -> Iterator[None]:
    vars(math).update({function.__name__: logged for function, logged in LOGGED.items()})
    try:
        yield
    finally:
        vars(math).update({function.__name__: function for function in LOGGED})
