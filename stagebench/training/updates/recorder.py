"""Turns the PyTorch calls of one update into a tape.

At first it writes to no tensor, so their values mean nothing. Where Python reads one, or PyTorch rejects it,
the update is recorded again on real gradients, and its writes are taken back.
"""

import sys
from collections import Counter
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagebench.training.guard.objects import PLAIN
from stagebench.training.guard.values import storage_of
from stagebench.training.guard.watch import Refused
from stagebench.training.updates.counters import ARITHMETIC, ROUNDINGS, could_count
from stagebench.training.updates.numbers import Log, Number, is_number, pin, plain
from stagebench.training.updates.places import Places
from stagebench.training.updates.spelling import spell
from stagebench.training.updates.tape import Ref, Tape, TapedCall
from stagebench.user_code import user_line
from stagebench_kernels.compiler.trace.checks import CONDITIONS
from stagebench_kernels.compiler.trace.measured import (
    Measured,
    Reading,
    in_python,
    value_needed,
    with_tensors,
)
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.modes import keywords_of, leaves, mapped

_CONSTANTS = PLAIN | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, type(...)}
_DESCRIBES = frozenset(
    "size dim ndimension numel nelement __len__ stride is_floating_point is_complex is_contiguous "  # noqa: SIM905
    "element_size device get_device result_type".split()
)
_VIEWING_ATTRIBUTES = {"data": Tensor.detach} | {name: getattr(Tensor, name).__get__ for name in ("T", "mT")}
_READS = {
    "item": lambda number: number,
    "__bool__": bool,
    "__float__": float,
    "__int__": int,
    "__index__": int,
}
_CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"})
_RESHAPES = frozenset({"t_", "transpose_", "squeeze_", "unsqueeze_"})
_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})
# Their float arguments go into the table, so that configs which differ only in those have one tape.
_TABLED = frozenset({"add", "sub", "mul", "div", "lerp"})
_LARGEST_WHOLE = 2**24  # the engines take numbers as float32


class Real(NamedTuple):
    """Of the step that is recorded."""

    loss: Tensor
    gradients: dict[int, Any]  # by the parameter's id


class NeedsValues(BaseException):
    """The recording is to start again, on real values and with all that is now known of its reading."""


def _number_type(*beside: Tensor) -> torch.dtype:
    return torch.float64 if any(each.dtype is torch.float64 for each in beside) else torch.float32


def _require_like_a_tensor(first: Tensor, arguments: Any, result: Tensor) -> None:
    """The engines take a number as a wide tensor without axes, which a narrow type meets in another way."""
    if torch.is_autocast_enabled(first.device.type):
        raise Refused("it computes under autocast")
    if first.dtype in ROUNDINGS:
        return
    compares, changing = result.dtype is torch.bool, leaves(arguments, Number)
    rounded = compares and any(first.new_tensor(x).item() != x for x in leaves(arguments, float))
    if rounded or (changing and (compares or not first.ndim)):
        raise Refused(f"a Python number meets a tensor in {first.dtype}")


def _is_exact(number: Any) -> bool:
    return not isinstance(number, float) and abs(number) <= _LARGEST_WHOLE


class TapeRecorder(TorchFunctionMode):
    def __init__(self, places: Places, log: Log, reading: Reading, real: Real | None) -> None:
        super().__init__()
        self.reads: Unsupported | None = None  # the first reading of a tensor's value
        self._reading, self._known, self._real = reading, reading.known, real
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # with their old values
        self._versions: Counter[int] = Counter()  # the writes, by storage
        self._picked: dict[int, int] = {}  # views that an engine may copy, by id: their storage's version
        self._places, self._log = places, log
        self._parts: list[list[TapedCall]] = []
        self._made: list[Tensor] = []  # by Ref
        self._refs: dict[int, Ref] = {}  # by id
        self._homes: dict[int, int] = {}  # places, by storage
        self._counts: dict[int, tuple[Tensor, Number]] = {}  # by storage
        self._actual: dict[int, Tensor] = {}  # what stands for a place's tensor, by id
        self._placed: dict[int, Tensor] = {}  # and by place
        self._numbers: dict[tuple[int, torch.dtype], Ref] = {}
        self.moved: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a tensor and its new `.data`

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profile, trace = sys.getprofile(), sys.gettrace()  # which would make all this three times as slow
        sys.setprofile(None)
        sys.settrace(None)
        try:
            return self.call(func, *args, **keywords_of(func, kwargs))
        finally:
            sys.settrace(trace)
            sys.setprofile(profile)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        name = function.__name__
        if name in ("__get__", "__set__"):
            return self._attribute(function, function.__self__.__name__, *args)
        if name in _DESCRIBES or name.startswith(("_set_grad", "_record_function")):
            return function(*args, **kwargs)
        if name in _READS and (count := self._count(self.actual(args[0]))) is not None:
            return _READS[name](count)
        if name in _READS or function in CONDITIONS or function is value_needed:
            return self._read(function, args, kwargs)
        if self._reading.has_begun and leaves((args, kwargs), Measured):
            try:
                function, args, kwargs = with_tensors(function, args, kwargs, self.apply)
            except NotImplementedError as error:
                raise Refused(str(error)) from None
        if name in _RESHAPES and self._is_temporary(args[0]) and not leaves((args, kwargs), Number):
            self._refs[id(args[0])] = self._ref(self.apply(getattr(Tensor, name[:-1]), *args, **kwargs))
            return function(*args, **kwargs)
        return spell(self, function, args, kwargs)

    def take_back(self) -> None:
        """Undoes the writes of a recording on real values."""
        self._real = None
        while self._overwritten:
            Tensor.copy_(*self._overwritten.pop())

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        name, given = function.__name__, args
        args, kwargs = mapped(self.actual, args), kwargs and mapped(self.actual, kwargs)
        numbers = leaves((args, kwargs), Number)
        try:
            plain_args, plain_kwargs = mapped(plain, (args, kwargs)) if numbers else (args, kwargs)
            result = function(*plain_args, **plain_kwargs)
        except torch.linalg.LinAlgError:
            self._require_values()
            raise
        if not (results := leaves(result, Tensor)):
            raise Refused(f"Python reads a tensor's value, by `{name}`")
        is_input = bool(args) and result is args[0]
        if is_input or (isinstance(result, Tensor) and storage_of(result) in self._counts):
            for number in numbers:
                pin(number)  # a dropout, say, returns its input only at a rate of 0
            return given[0] if is_input else result
        if isinstance(result, Tensor) and self._counted(name, args, kwargs, result):
            return result
        if name in _CASTS and result.device == args[0].device:
            return self._emit("cast", (self._ref(args[0]), result.dtype), {}, result)
        first = args[0] if args and type(args[0]) is Tensor else (leaves(args, Tensor) or results)[0]
        _require_like_a_tensor(first, (args, kwargs), results[0])
        dtype = torch.float64 if function is in_python else _number_type(first, *results)
        tabled = function is in_python or (name in _TABLED and first.dtype is dtype)
        whole = name == "__getitem__" or not (first.is_floating_point() or function is in_python)

        def taped(item: Any) -> Any:
            if whole and type(item) is Number and isinstance(plain(item), Integral):
                return self._argument(item, torch.int64)
            return self._argument(self._log.number(item) if tabled and type(item) is float else item, dtype)

        self._emit(function, mapped(taped, args), kwargs and mapped(taped, kwargs), result)
        if any(each._is_view() for each in results) or self._picked:
            self._note_picked(name, args, kwargs, result)
        if name in _MAY_COPY and storage_of(result) != storage_of(args[0]):
            return self.apply(Tensor.clone, result)  # an engine's layout might have made it a view
        return result

    def write(self, target: Tensor, source: Any) -> Tensor:
        actual, source = self.actual(target), self.actual(source)
        if self._real is not None:
            self._overwritten.append((actual.data, actual.data.clone()))
            actual.data.copy_(plain(source))
        if self._count(actual) is not None:
            count = self._count(source) if isinstance(source, Tensor) else source
            if count is not None:
                self._set_count(actual, count)
                return target
            self._places.stop_counting(actual)
            self._emit(Tensor.clone, (self._ref(actual),), {}, actual)
            del self._counts[storage_of(actual)]
        if id(actual) in self._picked:
            raise Refused("it writes through an index that changes by step")
        dtype = _number_type(actual) if actual.is_floating_point() else torch.int64
        if not isinstance(source, Tensor):
            source = self._log.number(source)
            if dtype is torch.int64:
                source = self._log.apply(ROUNDINGS.get(actual.dtype, int), source)
        self._emit("write", (self._ref(actual), self._argument(source, dtype)), {}, ())
        self._versions[storage_of(actual)] += 1
        return target

    def gradients(self, parameters: list[Tensor]) -> Tensor:
        """Ends a part. Gives each of these parameters a gradient, and returns the loss."""
        away = [
            (self.home(tensor), data) for tensor, data in self.moved.values() if self._places.owns(tensor)
        ]
        saved = [(home, self.apply(Tensor.clone, home)) for home, _ in away]
        self.assign(away)
        self._parts.append([])
        self.assign(saved)
        for each in parameters:
            description = self._places.number_of(each), each.shape, each.dtype
            values = self._real.gradients[id(each)].clone() if self._real else torch.ones_like(each)
            each.grad = self._emit("gradient", description, {}, values)
        return self._emit(
            "loss", (), {}, self._real.loss.clone() if self._real else parameters[0].new_ones(())
        )

    def watch(self, parameters: list[Tensor]) -> Callable[[], bool]:
        def marks() -> list[Any]:
            with torch._C.DisableTorchFunction():
                return [(self._versions[storage_of(x)], id(self.moved.get(id(x)))) for x in parameters]

        start = marks()
        return lambda: marks() != start

    def assign(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """All at once."""
        for target, source in [(target, self.apply(Tensor.clone, source)) for target, source in pairs]:
            self.write(target, source)

    def assign_numbers(self, pairs: list[tuple[Tensor, Any]]) -> None:
        """The same, for Python numbers."""
        copies = [self.apply(in_python, "float", x.tensor) if type(x) is Measured else x for _, x in pairs]
        for (target, _), copy in zip(pairs, copies, strict=True):
            self.write(target, copy)

    def actual(self, item: Any) -> Any:
        """The tensor that calls are made on."""
        if type(item) is Number or not isinstance(item, Tensor):
            return item
        if id(item) in self.moved:
            return self.moved[id(item)][1]
        return item if id(item) in self._refs or storage_of(item) in self._counts else self.home(item)

    def counts(self) -> dict[int, Number]:
        """The new value of each counter, by cell."""
        cells = self._places.counters
        return {cells[storage]: count for storage, (_, count) in self._counts.items() if storage in cells}

    def tape(self) -> Tape:
        written = [place for storage, place in self._homes.items() if self._versions[storage]]
        return Tape.of(self._parts, written)

    def _read(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A float becomes a Measured. A flag gets its real answer, which the tape tests at each step."""
        name = "float" if function is value_needed else function.__name__
        reason = f"Python reads a tensor's value, by `{name}`"
        is_float = function is Tensor.item and args[0].dtype in (torch.float32, torch.float64)
        if function in (value_needed, Tensor.__float__):
            self._reading.note_conversion(skipping=__file__)
        if self._reading.known > self._known:
            raise NeedsValues
        is_flag = args[0].dtype is torch.bool or name not in ("item", "__int__", "__index__")
        if not (is_float or (is_flag and function in CONDITIONS)):
            raise Refused(reason)
        self._require_values()
        self.reads = self.reads or Unsupported(reason, user_line())
        if is_float:
            return Measured(self.apply(in_python, "float", args[0]))
        with self:
            flag = CONDITIONS[function](*args, **kwargs).bool()
        answer = function(*mapped(self.actual, args), **kwargs)
        self.apply(in_python, "require_equal", flag, float(answer))
        return answer

    def _is_temporary(self, tensor: Tensor) -> bool:
        """Whether the update has made it, so that a change of its shape concerns only later calls."""
        is_moved = id(tensor) in self.moved or any(tensor is data for _, data in self.moved.values())
        return id(tensor) in self._refs and not is_moved and self._count(tensor) is None

    def _require_values(self) -> None:
        if not self._reading.has_begun:
            self._reading.has_begun = True
            raise NeedsValues

    def _attribute(self, function: Any, name: str, tensor: Tensor, *value: Any) -> Any:
        if not value and name in _VIEWING_ATTRIBUTES:
            return self.apply(_VIEWING_ATTRIBUTES[name], tensor)
        if value and name == "data" and (value[0].shape, value[0].dtype) == (tensor.shape, tensor.dtype):
            self.moved[id(tensor)] = tensor, self.actual(value[0])
            return None
        if (value and not (name == "grad" and self._places.owns(tensor))) or name == "_version":
            raise Refused(f"it uses a tensor's `{name}`")
        return function(tensor, *value)

    def home(self, tensor: Tensor) -> Tensor:
        """The memory that a tensor had before the update."""
        if id(tensor) not in self._actual:
            actual = tensor.detach()
            if (cell := self._places.counter_of(tensor)) is not None:
                if storage_of(tensor) not in self._counts:
                    self._counts[storage_of(tensor)] = actual, self._log.read(cell, tensor.item())
            elif (place := self._places.number_of(tensor)) in self._placed:
                actual = self._placed[place]
            else:
                self._placed[place], self._homes[storage_of(tensor)] = actual, place
                self._emit("place", (place, tensor.shape, tensor.dtype), {}, actual)
            self._actual[id(tensor)] = actual
        return self._actual[id(tensor)]

    def _note_picked(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """To PyTorch, `w[step]` and `w[w.argmax()]` are views. An engine gathers them."""
        tensors, options = leaves((args, kwargs), Tensor), (args[1:], kwargs)
        indexed = [*leaves(options, Number), *(() if name.endswith("_as") else leaves(options, Tensor))]
        if indexed or any(id(each) in self._picked for each in tensors):
            storages = set(map(storage_of, tensors))
            views = [each for each in leaves(result, Tensor) if storage_of(each) in storages]
            self._picked |= {id(view): self._versions[storage_of(view)] for view in views}

    def _count(self, tensor: Tensor) -> Number | None:
        return self._counts.get(storage_of(tensor), (None, None))[1]

    def _set_count(self, tensor: Tensor, value: Any) -> None:
        self._counts[storage_of(tensor)] = tensor, self._log.apply(ROUNDINGS[tensor.dtype], value)

    def _counted(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> bool:
        """Makes the result a counter, if only counters and numbers went into it."""
        if not could_count(result):
            return False
        converts = name in _CASTS or name in ("tensor", "as_tensor", "scalar_tensor")
        operands = [self._count(x) if isinstance(x, Tensor) else x for x in args[: 1 if converts else None]]
        if not operands or not all(is_number(plain(x)) or type(plain(x)) is bool for x in operands):
            return False
        if not converts and (name not in ARITHMETIC or kwargs):
            return False
        if not converts and len(args) == 2:  # PyTorch first rounds both to one type
            dtype = torch.result_type(*mapped(plain, args)) if result.dtype is torch.bool else result.dtype
            operands = [self._rounded(*pair, dtype) for pair in zip(args, operands, strict=True)]
        self._set_count(result, operands[0] if converts else self._log.apply(ARITHMETIC[name], *operands))
        return True

    def _rounded(self, argument: Any, number: Any, dtype: torch.dtype) -> Any:
        if type(number) is not Number:
            return ROUNDINGS[dtype](number)
        is_rounded = isinstance(argument, Tensor) and argument.dtype is dtype
        return number if is_rounded else self._log.apply(ROUNDINGS[dtype], number)

    def _ref(self, tensor: Tensor) -> Ref:
        if (count := self._count(tensor)) is None:
            if id(tensor) in self._picked and self._picked[id(tensor)] != self._versions[storage_of(tensor)]:
                raise Refused("it changes a tensor while it holds a part, by an index that changes by step")
            return self._refs[id(tensor)]
        number = self._made[
            self._number(count, torch.float32 if tensor.dtype is torch.bool else tensor.dtype)
        ]
        if number.dtype != tensor.dtype:
            number = self._emit("cast", (self._ref(number), tensor.dtype), {}, number.to(tensor.dtype))
        return self._ref(self.apply(Tensor.expand, number, tensor.shape) if tensor.ndim else number)

    def _number(self, number: Number, dtype: torch.dtype) -> Ref:
        key = self._log.column(number), dtype
        if key not in self._numbers:
            result = torch.ones((), dtype=dtype, device="cpu")
            if dtype is not torch.int64:
                self._emit("number", key, {}, result)
            elif self._log.decide(_is_exact, number):
                self._emit("cast", (self._number(number, torch.float32), dtype), {}, result)
            else:
                raise Refused(f"it hands PyTorch a whole number above {_LARGEST_WHOLE:,}")
            self._numbers[key] = self._refs[id(result)]
        return self._numbers[key]

    def _argument(self, item: Any, dtype: torch.dtype) -> Any:
        if type(item) is Number:
            return self._number(item, dtype)
        if isinstance(item, Tensor):
            return self._ref(item)
        if type(item) not in _CONSTANTS and not isinstance(item, np.number):
            raise Refused(f"it hands PyTorch a {type(item).__name__}")
        return item.item() if isinstance(item, np.number) else item

    def _emit(self, function: Callable[..., Any] | str, args: Any, kwargs: Any, result: Any) -> Any:
        tensors, refs = leaves(result, Tensor), []
        for tensor in tensors:
            refs.append(Ref(len(self._made)))
            self._refs[id(tensor)] = refs[-1]
            self._made.append(tensor)
        self._parts[-1].append(
            TapedCall(function, args, kwargs, tuple(refs), tensors[0].dtype if tensors else None)
        )
        return result
