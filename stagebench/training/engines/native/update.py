"""Compiles a tape into plans, and binds them to a run's tensors."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagebench.training.guard.values import storage_of
from stagebench.training.run import RunState
from stagebench.training.updates.tape import Tape, TapedCall, play
from stagebench_kernels import _native
from stagebench_kernels.compiler.cpu.binding import Binding, Compiled
from stagebench_kernels.compiler.cpu.plan import Plan, plan_of
from stagebench_kernels.compiler.ops.foreign import as_stored
from stagebench_kernels.compiler.trace.measured import in_python
from stagebench_kernels.compiler.trace.parts import Carried, PartsRecorder
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.modes import leaves, mapped


class _Player:
    """A tensor in bfloat16 is one in float32, rounded after each call."""

    def __init__(self, tape: Tape) -> None:
        self.recorder = PartsRecorder(1 + max([0, *(column for column, _ in tape.arguments_of("number"))]))
        self._coarse: set[int] = set()  # storages

    def place(self, number: int, shape: Any, dtype: torch.dtype) -> Tensor:
        return self._noted(self.recorder.load(("place", number), shape, _widened(dtype), kept=True), dtype)

    def gradient(self, place: int, shape: Any, dtype: torch.dtype) -> Tensor:
        return self.recorder.load(("gradient", place), shape, dtype, kept=False)

    def loss(self) -> Tensor:
        return self.recorder.load(("loss", 0), (), torch.float32, kept=False)

    def number(self, column: int, dtype: torch.dtype) -> Tensor:
        return self.recorder.number(column, dtype)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return self._rounded(self.recorder.cast(tensor, _widened(dtype)), dtype)

    def write(self, target: Tensor, source: Tensor) -> None:
        coarse = storage_of(target) in self._coarse
        self.recorder.write(target, self.recorder.round_to_bfloat16(source) if coarse else source)

    def run(self, call: TapedCall, args: Any, kwargs: Any) -> Any:
        assert callable(call.function)
        if call.dtype is torch.float32 and call.function is not in_python:
            args, kwargs = mapped(self._narrowed, (args, kwargs))
        result = self.recorder.call(call.function, *mapped(_widened, args), **mapped(_widened, kwargs))
        if call.dtype is not torch.bfloat16 or all(
            storage_of(x) in self._coarse for x in leaves(result, Tensor)
        ):
            return result
        return self._rounded(result, call.dtype)

    def _narrowed(self, item: Any) -> Any:
        is_double = isinstance(item, Tensor) and item.dtype is torch.float64 and not item.ndim
        return self.recorder.cast(item, torch.float32) if is_double else item

    def _rounded(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return (
            self._noted(self.recorder.round_to_bfloat16(tensor), dtype) if dtype is torch.bfloat16 else tensor
        )

    def _noted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype is torch.bfloat16:
            self._coarse.add(storage_of(tensor))
        return tensor


def _widened(item: Any) -> Any:
    return torch.float32 if item is torch.bfloat16 else item


Parts = list[tuple[Plan, list[Any]]]  # each with the keys of its residents


@functools.lru_cache(maxsize=64)
def lowered(tape: Tape, buffers: range, isa: str) -> Parts | Unsupported:
    """`buffers` are the places that the loss may write to."""
    player, values = _Player(tape), dict[int, Tensor]()
    try:
        for calls in tape.parts:
            for place in buffers:
                player.recorder.reload(("place", place))
            play(calls, values, player)
            player.recorder.end_part()
        plans = [(plan_of(graph, slices=1), keys) for graph, keys in player.recorder.parts()]
    except Unsupported as refusal:
        return Unsupported(refusal.reason)
    except Exception as error:  # PyTorch has made these calls, so it is a limit of the compiler
        return Unsupported(str(error))
    return [(plan, [keys[number] for number in plan.residents]) for plan, keys in plans]


def compiled_parts(run: RunState, tape: Tape) -> Parts:
    """Raises Unsupported."""
    places = run.update.places
    parts = lowered(tape, range(places.parameters, places.owned), _native.active_isa())
    if isinstance(parts, Unsupported):
        raise Unsupported(*parts.args)
    return parts


def require_seen_by_loss(run: RunState, tape: Tape) -> None:
    """The loss's plans must read what the tape writes from the same memory, at each step."""
    compiled: Compiled = run.compiled
    places = run.update.places
    written = {storage_of(places.tensors[place]): places.tensors[place] for place in tape.written}
    for each in (each for binding in compiled.bindings.values() for each in binding.residents):
        if (tensor := written.get(storage_of(each), each)) is not each and not (
            each.is_contiguous() and tensor.is_contiguous() and each.dtype is torch.float32
        ):
            name = places.snapshot.name_of(tensor)
            raise Unsupported(f"it changes `{name}`, of which the loss's plan reads a copy")


class BoundUpdate(NamedTuple):
    tapes: list[list[Binding]]  # for each tape, its parts
    gradients: list[Tensor]  # where the loss's plan is to leave them; empty for one that no part reads
    loss: Tensor

    @property
    def parts(self) -> list[Binding]:
        return [part for parts in self.tapes for part in parts]


def bind(run: RunState) -> BoundUpdate:
    tensors = run.update.places.tensors
    memory: dict[Any, Tensor] = {("loss", 0): torch.empty(1, dtype=torch.float32, device="cpu")}

    def tensor_of(key: Any) -> Tensor:
        if isinstance(key, Tensor):
            return key
        if key[0] == "place":
            return memory.setdefault(key, as_stored(tensors[key[1]]))
        if key not in memory:
            size, dtype = key[1:] if isinstance(key, Carried) else (tensors[key[1]].numel(), torch.float32)
            stored = torch.int64 if dtype in (torch.int32, torch.int64) else torch.float32
            memory[key] = torch.empty(size, dtype=stored, device="cpu")
        return memory[key]

    def bound(plan: Plan, keys: list[Any]) -> Binding:
        residents = list(map(tensor_of, keys))
        roles = [plan.graph.residents[number] for number in plan.residents]
        return Binding(
            plan, residents, [x for x, role in zip(residents, roles, strict=True) if role.update], []
        )

    tapes = [[bound(*part) for part in compiled_parts(run, tape)] for tape in run.update.tapes]
    gradients = {id(tensors[key[1]]): tensor for key, tensor in memory.items() if key[0] == "gradient"}
    unread = memory["loss", 0][:0]
    parameters = run.compiled.bindings[run.order.batch_size].parameters
    return BoundUpdate(tapes, [gradients.get(id(each), unread) for each in parameters], memory["loss", 0])
