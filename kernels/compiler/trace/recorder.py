"""Runs the loss once on stand-in tensors, and turns its PyTorch calls into a graph. Nothing is computed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...errors import Unsupported
from ...modes import keywords_of, leaves
from ..ir.graph import FLOAT
from ..ops.python_floats import BITS, python_float
from ..ops.value import Value
from ..passes.differentiate import append_gradients
from . import calls, complex_numbers
from .checks import CONDITIONS, UNKNOWN, Checks, is_condition
from .composite_draws import COMPOSITE_DRAWS
from .foreign import record_foreign
from .lowering import RULES, Rule, Updated
from .lowering.arithmetic import cast
from .lowering.rules import require
from .lowering.sparse_products import SPARSE_RULES
from .measured import Measured, Reading, in_python, value_needed, with_tensors
from .stand_ins import StandIns, address, require_ordinary


def _without_unused(kwargs: dict[str, Any]) -> dict[str, Any]:
    for unused in ("out", "generator", "requires_grad"):
        given = kwargs.pop(unused, None)
        require(given is None or given is False, f"the argument `{unused}`")
    return kwargs


class Recorder(TorchFunctionMode):
    def __init__(
        self,
        stand_ins: StandIns,
        answers: Iterable[int] | None = None,
        locate: Callable[[], str] = str,
        on_cpu: bool = True,
    ) -> None:
        """Without `answers`, Python may test nothing that varies. Only a CPU's plan can call PyTorch."""
        super().__init__()
        self.on_cpu = on_cpu
        self.reading = Reading()
        self.locate = locate
        self.checks = Checks(answers)
        self.stand_ins = stand_ins
        self.builder = stand_ins.builder
        self.refusal: Unsupported | None = None  # kept, in case the user's code swallows it
        self.sources: dict[int, tuple[Tensor, Tensor]] = {}  # what constants came from, with copies
        self.random_state = torch.get_rng_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(keywords_of(func, kwargs))
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if kwargs.get("requires_grad") and func not in calls.REQUIRES_GRAD:
            made = self.__torch_function__(func, types, args, kwargs | {"requires_grad": False})
            return self.__torch_function__(Tensor.requires_grad_, types, (made,))
        measured = self.reading.has_begun and leaves((args, kwargs), Measured)
        # A further tensor, as in full_like(x, x.mean()), is there for its value.
        if func in calls.METADATA and not (measured or calls.tensors_in(*args[1:], *kwargs.values())):
            return self._made_here(func(*args, **kwargs), ())
        try:
            if measured:
                func, args, kwargs = with_tensors(func, args, kwargs, self.call)
                return self.call(func, *args, **kwargs)
            return self._record(func, args, kwargs)
        except Exception as error:
            if error is self.refusal:  # of a call within a rule
                raise
            # PyTorch has run this step, so whatever went wrong is a limit of the recorder.
            detail = str(error) if isinstance(error, NotImplementedError) else "these arguments"
            if any(tensor.layout != torch.strided for tensor in calls.tensors_in(args)):
                detail = "a sparse tensor"
            raise self.refuse(calls.name_of(func), detail) from error

    def refuse(self, name: str, detail: str) -> Unsupported:
        self.refusal = self.refusal or Unsupported(f"`{name}`: {detail}", self.locate())
        return self.refusal

    @contextmanager
    def outside(self, tracking: bool) -> Iterator[None]:
        """For work on the graph between two of the step's calls."""
        with torch._C.DisableTorchFunction(), self.builder.grad_mode(tracking):
            yield

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(function, (), args, kwargs)

    def remember_source(self, tensor: Tensor) -> None:
        if id(tensor) not in self.sources and address(tensor) not in self.stand_ins.made_here:
            self.sources[id(tensor)] = tensor, tensor.detach().clone()

    def _record(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = calls.tensors_in(*args, *kwargs.values())
        for tensor in tensors:
            self.stand_ins.adopt(tensor)
        if func in calls.REQUIRES_GRAD and all((*args[1:], *kwargs.values())):
            self.stand_ins.make_leaf(args[0])
            return args[0] if func == Tensor.requires_grad_ else None
        if func is torch.autograd.grad:
            return self._gradients(*args, **kwargs)
        if func in (Tensor.__getitem__, Tensor.__setitem__) and len(tensors) > 1:
            args = (args[0], self._with_numbers(args[1]), *args[2:])
        if func in COMPOSITE_DRAWS:
            with self:
                return COMPOSITE_DRAWS[func](*args, **_without_unused(kwargs))
        varies = any(map(self.stand_ins.varies, tensors))
        answer = self.checks.next_answer() if is_condition(func, args) else None
        rule = RULES.get(func)
        in_place = bool(kwargs.get("inplace")) or calls.writes_first_argument(func)
        target = kwargs.get("out") if not in_place else args[0]
        writes_outside = target is not None and address(target) not in self.stand_ins.made_here
        if not (writes_outside or (rule and rule.varies) or varies):
            return self._fold(func, args, kwargs, tensors)

        if func is torch._sample_dirichlet:
            self.builder.tracking = True  # its gradient comes from the autograd.Function around the call
            return self._lower(func, RULES[func], args, kwargs, in_place=False)
        self._require_ordinary_autograd()
        self.builder.tracking = torch.is_grad_enabled()
        if sparse := [tensor for tensor in tensors if tensor.layout != torch.strided]:
            require(func in SPARSE_RULES and not any(map(self.stand_ins.varies, sparse)), "a sparse tensor")
            self.builder.consulted += sparse
            return self._lower(func, SPARSE_RULES[func], args, kwargs, in_place=False)
        if answer is not None or func is torch._assert_async:
            return self._check(func, args, kwargs, answer)
        if isinstance(out := kwargs.get("out"), Tensor):
            result = self.call(func, *args, **{name: x for name, x in kwargs.items() if name != "out"})
            require((result.shape, result.dtype) == (out.shape, out.dtype), "an `out` of another kind")
            return self.call(Tensor.copy_, out, result)
        if func is in_python:
            return self._in_python(*args, **kwargs)
        if func in calls.READS_VALUES or func is value_needed:
            return self._read(func, args[0])
        is_view = func in calls.VIEWS or (func == Tensor.__getitem__ and calls.is_plain_index(args[1]))
        if is_view and (func is not torch.view_as_complex or complex_numbers.holds_pairs(args[0])):
            return self._view(func, args, kwargs)
        try:
            return self._by_rule(func, args, dict(kwargs), tensors, in_place)
        except Exception as error:
            if error is self.refusal or not self.on_cpu:
                raise
            try:
                return self._foreign(func, args, kwargs, in_place)
            except NotImplementedError:
                if rule is None:
                    raise
            raise

    def _by_rule(
        self, func: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor], in_place: bool
    ) -> Any:
        require(not any(map(self.stand_ins.holds_bits, tensors)), f"a tensor in {torch.float64}")
        if in_parts := complex_numbers.rule_for(func, [*tensors, *args]):
            with self:
                return in_parts(*args, **_without_unused(kwargs))
        if func == Tensor.__setitem__ and calls.is_plain_index(args[1]):
            return self._assign(*args)
        require(func in RULES, "no native operator")
        result = self._lower(func, RULES[func], args, kwargs, in_place)
        selects = func == Tensor.__getitem__ and calls.selects_by_tensor(args[1])
        if selects or (func is torch.einsum and len(tensors) == 1 and func(*args)._is_view()):
            self.stand_ins.note_copy(result, tensors[0], read_only=True)
        if func in calls.CASTS and "memory_format" in kwargs and result is args[0]:
            result = self.stand_ins.stand_in(self.stand_ins.value_of(result).clone())
            self.stand_ins.note_copy(result, args[0])  # PyTorch's layout decides whether it copies
        if func in calls.VALIDATIONS:
            self.checks.validations.add(self.stand_ins.value_of(result).view.buffer)
        return result

    def _foreign(self, func: Callable[..., Any], args: Any, kwargs: Any, in_place: bool) -> Any:
        self.builder.tracking = torch.is_grad_enabled()
        if not in_place:
            return record_foreign(self.stand_ins, func, args, kwargs)
        pure: Any = func if kwargs.pop("inplace", None) else getattr(Tensor, func.__name__[:-1], None)
        require(pure and not args[0].is_complex(), "no native operator for this write in place")
        result = record_foreign(self.stand_ins, pure, args, kwargs)
        require((result.shape, result.dtype) == (args[0].shape, args[0].dtype), "a write of another kind")
        self.stand_ins.overwrite(args[0], self.stand_ins.value_of(result), fresh=True)
        return args[0]

    def _read(self, func: Callable[..., Any], tensor: Tensor) -> Measured:
        if self.on_cpu and func in (value_needed, Tensor.__float__):
            self.reading.note_conversion()
        require(self.on_cpu and func is Tensor.item and tensor.dtype in (FLOAT, torch.float64), UNKNOWN)
        self.reading.has_begun = True
        return Measured(self._in_python("float", tensor))

    def _in_python(self, function: str, *operands: Any, dtype: torch.dtype = torch.float64) -> Tensor:
        tensors = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in operands]
        lift = self.stand_ins.bits_of, self.stand_ins.value_of
        values = [lift[x.dtype is not torch.float64](x) for x in tensors]
        result = python_float(function, values, BITS if dtype is torch.float64 else dtype)
        return self.stand_ins.stand_in_as(result, dtype)

    def _check(self, func: Callable[..., Any], args: Any, kwargs: Any, answer: int | None) -> int | None:
        """An assertion has no answer, and must hold."""
        with self:
            condition = args[0].bool() if answer is None else CONDITIONS[func](*args, **kwargs)
        self.checks.add(self.stand_ins.value_of(condition), True if answer is None else answer, self.locate())
        return answer

    def _with_numbers(self, index: Any) -> Any:
        """A constant integer without axes selects a view, as a Python number does."""
        if isinstance(index, tuple):
            return tuple(map(self._with_numbers, index))
        if isinstance(index, slice):
            return slice(*self._with_numbers((index.start, index.stop, index.step)))
        is_number = isinstance(index, Tensor) and not index.ndim and index.dtype in (torch.int64, torch.int32)
        if not is_number or self.stand_ins.varies(index):
            return index
        self.remember_source(index)
        return int(index)

    def _gradients(self, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
        """torch.autograd.grad, which has made tuples of the first two."""
        self._require_ordinary_autograd()
        require(not options.get("is_grads_batched"), "the argument `is_grads_batched`")
        again, first_new = bool(options.get("create_graph")), len(self.builder.buffers)
        wanted = list(map(self.stand_ins.target_of, inputs))
        given = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs or [None] * len(outputs)
        self.builder.tracking = again
        pairs = zip(*self._lift(torch.autograd.grad, (outputs, given)), strict=True)
        seeds = [(y.view, g or self.builder.full(y.shape, 1.0)) for y, g in pairs if y.tracked]
        found = append_gradients(self.builder, seeds, wanted, again)
        # PyTorch has run this step, so where it must give a gradient and none flows, it gave zeros.
        if options.get("materialize_grads") or not options.get("allow_unused"):
            found = [g or self.builder.full(x.shape, 0.0) for g, x in zip(found, wanted, strict=True)]
        return self._expose(tuple([g and g.apply("copy") for g in found]), first_new)

    def _require_ordinary_autograd(self) -> None:
        require(torch._C._is_fwd_grad_enabled(), "inside a custom autograd.Function or inference mode")
        require(not torch.is_autocast_enabled("cpu"), "under autocast")
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        require(hooks is None, "under checkpointing or hooks on saved tensors")

    def _fold(self, func: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Works a call on constants out now."""
        require(kwargs.get("generator") is None, "a draw from a generator of its own")
        if func not in calls.VIEWS:
            for tensor in tensors:
                self.remember_source(tensor)
        result = func(*args, **kwargs)
        require(not self.drew(), "no native operator for this random draw")
        if func in calls.VIEWS and any(address(x) != address(tensors[0]) for x in calls.tensors_in(result)):
            self.remember_source(tensors[0])
        return self._made_here(result, tensors)

    def drew(self) -> bool:
        return not torch.equal(torch.get_rng_state(), self.random_state)

    def _made_here(self, result: Any, arguments: Any) -> Any:
        if isinstance(result, Tensor | list | tuple) and not isinstance(result, torch.Size):
            for tensor in calls.tensors_in(result):
                if all(address(tensor) != address(argument) for argument in arguments):
                    self.stand_ins.made_here[address(tensor)] = tensor
        return result

    def _view(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        base, others = args[0], (*args[1:], *kwargs.values())
        plain = not calls.tensors_in(others) and not any(isinstance(each, torch.dtype) for each in others)
        require(plain or calls.name_of(func).endswith("_as"), "a tensor or a type as an argument")
        require_ordinary(base)
        result = calls.FORGIVING.get(func, func)(*args, **kwargs)
        if not self.stand_ins.varies(base):
            return result
        if isinstance(result, Tensor) and address(result) != address(base):
            if self.stand_ins.holds_bits(base):
                bits = self.stand_ins.value_of(base).clone().reshape(*result.shape)
                copy = self.stand_ins.stand_in_as(bits, base.dtype)
            elif base.is_complex():
                with self:
                    copy = complex_numbers.on_each_part(Tensor.reshape, base, result.shape)
            else:
                copy = self.stand_ins.stand_in(self.stand_ins.value_of(base).clone().reshape(*result.shape))
            if func in calls.FORGIVING:
                self.stand_ins.note_copy(copy, base)
            return copy
        for view in calls.tensors_in(result):
            self.stand_ins.note_view(view, base, func in calls.DETACHES or not self.builder.tracking)
        return result

    def _assign(self, tensor: Tensor, index: Any, contents: Any) -> None:
        part = tensor[index]
        self.stand_ins.note_view(part, tensor, detached=False)
        func = Tensor.copy_ if isinstance(contents, Tensor) else Tensor.fill_
        self._lower(func, RULES[func], (part, contents), {}, in_place=True)

    def _lower(
        self, func: Callable[..., Any], rule: Rule, args: Any, kwargs: dict[str, Any], in_place: bool
    ) -> Any:
        kwargs.pop("inplace", None)
        kwargs = _without_unused(kwargs)
        require(not (rule.varies and self.drew()), "the step seeds the random generator")
        if rule.in_pytorch:
            tensors = calls.tensors_in(*args, *kwargs.values())
            require(not any(tensor.is_complex() for tensor in tensors), "a complex tensor")
            with self, self.builder.exactly():
                result = rule.lower(*args, **kwargs)
                return args[0].copy_(result) if in_place else result
        lifted = self._lift(func, args)
        named = {name: self._lift(func, each) for name, each in kwargs.items()}
        first_new = len(self.builder.buffers)
        result = rule.lower(*([self.builder] if rule.takes_builder else []), *lifted, **named)
        if isinstance(result, Updated):
            for argument, contents in result.writes:
                assert argument.origin is not None
                self.stand_ins.overwrite(argument.origin, contents, fresh=True)
            result = result.result
        if not in_place:
            return self._expose(result, first_new)
        if result is not lifted[0]:
            contents = cast(result, args[0].dtype)
            self.stand_ins.overwrite(args[0], contents, fresh=contents.view.buffer >= first_new)
        return None if func == Tensor.__setitem__ else args[0]

    def _lift(self, func: Callable[..., Any], item: Any) -> Any:
        if isinstance(item, Tensor) and item.layout == torch.strided:
            value = self.stand_ins.value_of(item)
            other_float = item.is_floating_point() and item.dtype != FLOAT
            if item.is_complex() or (other_float and func not in calls.CASTS):
                require(item.dtype == torch.float64 and item.ndim == 0, f"a tensor in {item.dtype}")
                return value.to(FLOAT)
            return value
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)([self._lift(func, each) for each in item])
        return item.item() if isinstance(item, np.generic) else item

    def _expose(self, result: Any, first_new: int) -> Any:
        if isinstance(result, tuple):
            return type(result)([self._expose(each, first_new) for each in result])
        if not isinstance(result, Value):
            return result
        if result.origin is not None:
            return result.origin
        shared = result.view.buffer < first_new
        return self.stand_ins.stand_in(result.clone() if shared or not result.is_whole else result)
