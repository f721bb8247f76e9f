"""An update as plain data: PyTorch calls on tensors that are known by their place, not by their memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from stagebench_kernels.modes import leaves, mapped


class Ref(int):
    """The result of an earlier call."""

    def __repr__(self) -> str:
        return f"%{int(self)}"


class TapedCall(NamedTuple):
    """A function of PyTorch that changes no argument, or the name of a method of the engine's player:

    place(number, shape, dtype), gradient(place, shape, dtype), loss(), number(column, dtype),
    cast(tensor, dtype), write(target, source).
    """

    function: Callable[..., Any] | str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Ref, ...]
    dtype: Any  # of the first result


@dataclass(frozen=True)
class Tape:
    """Each part follows one evaluation of the gradient. Places count the model's tensors first."""

    identity: tuple[Any, ...]
    parts: tuple[tuple[TapedCall, ...], ...] = field(compare=False)
    written: frozenset[int] = field(compare=False)  # places
    coarse: bool = field(compare=False)  # whether it rounds to 16 bits

    @classmethod
    def of(cls, parts: list[list[TapedCall]], written: Iterable[int]) -> "Tape":
        calls = [call for part in parts for call in part]
        # As text, since 1 equals 1.0, and a slice has no hash.
        text = repr([[call[1:] for call in part] for part in parts])
        coarse = any(
            call.dtype and call.dtype.is_floating_point and call.dtype.itemsize < 4 for call in calls
        )
        functions = [call.function for call in calls]
        return cls((text, *functions), tuple(map(tuple, parts)), frozenset(written), coarse)

    def arguments_of(self, method: str) -> list[tuple[Any, ...]]:
        return [call.args for part in self.parts for call in part if call.function == method]


def play(calls: Iterable[TapedCall], values: dict[int, Tensor], player: Any) -> None:
    """Adds each result to `values`. `player.run(call, args, kwargs)` makes the calls of PyTorch."""

    def resolved(item: Any) -> Any:
        return values[item] if type(item) is Ref else item

    for call in calls:
        args, kwargs = mapped(resolved, call.args), mapped(resolved, call.kwargs)
        if isinstance(call.function, str):
            result = getattr(player, call.function)(*args)
        else:
            result = player.run(call, args, kwargs)
        values.update(zip(call.results, leaves(result, Tensor), strict=True))
