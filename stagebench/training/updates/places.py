"""Where an update keeps its state: tensors, and numbers among the user's own objects."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagebench.training.guard.access import PLAIN, Access, Contents, signed
from stagebench.training.guard.code import Seen
from stagebench.training.guard.outline import outline_of
from stagebench.training.guard.reach import Reach
from stagebench.training.guard.snapshot import geometry, memory_of, storage_of
from stagebench.training.guard.sweep import Holder
from stagebench.training.updates.counters import could_count
from stagebench.training.updates.numbers import LOGGED, Log, is_number, plain
from stagebench.training.updates.tape import Unrecordable

CLOCKS = 2  # the first cells, which hold the step and the lr factor


class Slot(NamedTuple):
    holder: int
    position: int
    item: int | None = None  # within a tuple, such as `betas`

    def get(self, values: Sequence[Any]) -> Any:
        return values[self.position] if self.item is None else values[self.position][self.item]

    def put(self, values: list[Any], value: Any) -> None:
        old, item = values[self.position], self.item
        values[self.position] = value if item is None else (*old[:item], value, *old[item + 1 :])


Cell = Slot | Tensor


class Layout(NamedTuple):
    """What recordings have found out about the places, with each tensor as its position in the reach."""

    tensors: list[int]  # beyond the model's own
    cells: list[Slot | int]
    measured: list[int]
    counts: dict[int, Any]  # what the counters held


class Relearn(BaseException):
    """The recording took something for granted that the update changes, and must start again."""


def _read_handle(handle: Any) -> Contents:
    names = tuple([name for name in vars(handle) if name[0] != "_" and name != "observations"])
    return (*names, "evaluated"), (*map(vars(handle).get, names), handle.evaluated)


def _write_handle(handle: Any, contents: Contents) -> None:
    for name in _read_handle(handle)[0][:-1]:
        delattr(handle, name)
    for name, value in zip(*contents, strict=True):
        setattr(handle, name, value)


class _Reach(Reach):
    """Enters the run's handle, as far as a hook can."""

    def __init__(self, roots: Iterable[Any], handle: Any) -> None:
        self.entered: list[tuple[CodeType, dict[str, Any]]] = []
        self._handle, seen = handle, Seen()
        seen.names.add("param_groups")  # the schedule scales their rates before any of the user's code runs
        super().__init__(roots, seen)
        if handle is not None:
            self._instances.append(self._note(handle, handle, Access(_read_handle, _write_handle)))

    def enter(self, code: CodeType, module: dict[str, Any]) -> None:
        self.entered.append((code, module))
        super().enter(code, module)

    def _follow(self, values: Iterable[Any]) -> None:
        super()._follow([value for value in values if value is not self._handle])


class Places:
    """Numbers the tensors and the cells. A cell is a slot that holds a changing number, or a counter."""

    def __init__(self, roots: Iterable[Any], handle: Any, model: nn.Module) -> None:
        self.reach = _Reach(roots, handle)
        self.tensors: list[Tensor] = list(model.parameters())
        self.parameters = len(self.tensors)
        self.tensors += model.buffers()
        self.owned = len(self.tensors)
        self.cells: list[Cell] = []
        self.counters: dict[int, int] = {}  # cells, by storage
        self._numbers = {storage_of(tensor): place for place, tensor in enumerate(self.tensors)}
        self._measured: set[int] = set()  # storages that seemed to be counters, and take data
        self._given: dict[int, tuple[Any, ...]] = {}  # by holder, the values that stand in for its own
        self._marks: list[Any] = []
        self.replaces = False  # whether the latest changes put a new container in an old one's place

    @property
    def slots(self) -> dict[Slot, int]:
        """The cells that are slots, with their numbers."""
        return {cell: index for index, cell in enumerate(self.cells, CLOCKS) if isinstance(cell, Slot)}

    def outline(self) -> Hashable:
        """Equal for runs whose updates differ at most in the values of their tensors."""
        tensors = [each for each in self.reach.arrays if isinstance(each, Tensor)]
        return outline_of(self.reach), memory_of([*self.tensors[: self.owned], *tensors])

    def layout(self) -> Layout:
        position = self.reach.position
        measured = [x for x in self.reach.arrays if isinstance(x, Tensor) and storage_of(x) in self._measured]
        return Layout(
            [position[id(each)] for each in self.tensors[self.owned :]],
            [cell if isinstance(cell, Slot) else position[id(cell)] for cell in self.cells],
            [position[id(each)] for each in measured],
            {position[id(cell)]: cell.item() for cell in self.cells if isinstance(cell, Tensor)},
        )

    def adopt(self, layout: Layout) -> bool:
        """That of a run with the same outline, unless its counters stood elsewhere."""
        objects = self.reach.objects
        if any(objects[each].item() != count for each, count in layout.counts.items()):
            return False
        self.tensors[self.owned :] = [objects[each] for each in layout.tensors]
        self.cells = [cell if isinstance(cell, Slot) else objects[cell] for cell in layout.cells]
        self.counters = {storage_of(x): i for i, x in enumerate(self.cells, CLOCKS) if isinstance(x, Tensor)}
        self._numbers = {storage_of(tensor): place for place, tensor in enumerate(self.tensors)}
        self._measured = {storage_of(objects[each]) for each in layout.measured}
        self._marks += map(_marks, self.reach.arrays[len(self._marks) :])
        return True

    def owns(self, tensor: Tensor) -> bool:
        """Whether it is a parameter or a buffer of the model."""
        place = self._numbers.get(storage_of(tensor), self.owned)
        return place < self.owned and self.tensors[place] is tensor

    def number_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self.reach.position and not self.owns(tensor):
            raise Unrecordable("it uses a tensor that is neither the run's nor made by a PyTorch call")
        if tensor.layout is not torch.strided or tensor.is_complex():
            raise Unrecordable(f"`{self.reach.name_of(tensor)}` is sparse or complex")
        place = self._numbers.setdefault(storage_of(tensor), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        if geometry(tensor) != geometry(self.tensors[place]):
            raise Unrecordable(f"`{self.reach.name_of(tensor)}` is a view of another tensor")
        return place

    def counter_of(self, tensor: Tensor) -> int | None:
        storage = storage_of(tensor)
        if storage in self._numbers or storage in self._measured or id(tensor) not in self.reach.position:
            return None
        if storage not in self.counters and tensor.layout is torch.strided and could_count(tensor):
            self.counters[storage] = CLOCKS + len(self.cells)
            self.cells.append(tensor)
        return self.counters.get(storage)

    def stop_counting(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self.counters:
            self._measured.add(storage_of(tensor))

    def cells_for(self, numbers: dict[Slot, Any]) -> dict[int, Any]:
        """The new numbers by cell. Raises Relearn."""
        slots = self.slots
        if numbers.keys() <= slots.keys() and self._measured.isdisjoint(self.counters):
            return {slots[slot]: number for slot, number in numbers.items()}
        self.cells, self.counters = [*(slots | numbers)], {}
        raise Relearn

    def read(self) -> list[tuple[Cell, Any]]:
        holders = self.reach.holders
        return [
            (cell, cell.get(_values(holders[cell.holder])) if isinstance(cell, Slot) else cell.item())
            for cell in self.cells
        ]

    def write(self, numbers: Iterable[tuple[Cell, Any]]) -> None:
        for cell, number in numbers:
            if isinstance(cell, Slot):
                holder = self.reach.holders[cell.holder]
                values = list(_values(holder))
                cell.put(values, number)
                _store(holder, values)
            else:
                cell.data.fill_(number)

    def change(self) -> str:
        """Names something that the tapes took for granted, and that has changed."""
        try:
            numbers, tensors = self.changes()
        except Unrecordable as change:
            return change.name
        for slot in (*tensors, *numbers.keys() - self.slots.keys()):
            return self.name_of(slot)
        if self.replaces:
            return "a container"
        pairs = zip(self.reach.arrays, self._marks, strict=False)
        return next((self.reach.name_of(each) for each, marks in pairs if _marks(each) != marks), "")

    def changes(self) -> tuple[dict[Slot, Any], dict[Slot, Tensor]]:
        """The slots with another number, and those with another tensor. Raises Unrecordable for the rest."""
        reach, found = self.reach, {}
        self.replaces = False
        for index in sorted({*reach.touched(), *self._given}):
            holder = reach.holders[index]
            for slot, value in self._compare(index, *holder.access.read(holder.target)):
                if slot.holder != index or slot not in found:  # a container's successor has the say
                    found[slot] = value
        if any(reach.empty):
            raise _changed(reach.name_of(next(filter(None, reach.empty))))
        tensors = {slot: value for slot, value in found.items() if issubclass(type(value), Tensor)}
        return {slot: value for slot, value in found.items() if slot not in tensors}, tensors

    def held(self) -> Iterator[tuple[Slot, Tensor]]:
        for index, holder in enumerate(self.reach.holders):
            for position, value in enumerate(holder.values):
                if issubclass(type(value), Tensor):
                    yield Slot(index, position), value

    def name_of(self, slot: Slot) -> str:
        holder = self.reach.holders[slot.holder]
        return self.reach.name_in(holder, holder.keys[slot.position] if holder.keys else slot.position)

    @contextmanager
    def restored(self, log: Log | None = None) -> Iterator[None]:
        """Takes back what the block does to Python's objects. With a log, it sees numbers that are logged."""
        numbers, holders = self.read(), self.reach.holders
        given: dict[int, list[Any]] = {}
        for index, (cell, number) in enumerate(numbers, CLOCKS):
            if isinstance(cell, Slot):
                values = given.setdefault(cell.holder, list(holders[cell.holder].values))
                cell.put(values, log.read(index, number) if log else number)
        for index, holder in enumerate(holders if log else ()):
            for position, value in enumerate(holder.values if holder.access.write else ()):
                if type(value) is type(len) and value in LOGGED:  # imported from `math` by name
                    given.setdefault(index, list(holder.values))[position] = LOGGED[value]
        for index, values in given.items():
            _store(holders[index], values)
        self._given = {index: _values(holders[index]) for index in given}
        try:
            yield
        finally:
            self._given = {}
            self.reach.restore()
            self.write(numbers)
            self._marks += map(_marks, self.reach.arrays[len(self._marks) :])

    def _compare(
        self, index: int, keys: tuple[Any, ...], values: tuple[Any, ...]
    ) -> Iterator[tuple[Slot, Any]]:
        holder = self.reach.holders[index]
        before = self._given.get(index, holder.values)
        if len(values) != len(before) or not (
            all(map(operator.is_, keys, holder.keys)) or _equal(keys, holder.keys)
        ):
            new = [key for key in keys if type(key) is str and key not in holder.keys]
            raise _changed(self.reach.name_in(holder, new[0]) if new else self.reach.name_of(holder.owner))
        if all(map(operator.is_, before, values)):
            return
        for position, (old, new) in enumerate(zip(before, values, strict=True)):
            if _equal(old, new):
                continue
            slot = Slot(index, position)
            if _are_numbers(old, new) or _alike(old, new):
                yield slot, new
            elif type(old) is type(new) is tuple and len(old) == len(new) and _are_numbers(*old, *new):
                changed = [item for item in range(len(old)) if not _equal(old[item], new[item])]
                yield from ((Slot(index, position, item), new[item]) for item in changed)
            elif type(old) is type(new) and (inner := self._sole_holder(old)) is not None:
                self.replaces = True
                yield from self._compare(inner, *self.reach.holders[inner].access.read(new))
            else:
                raise _changed(self.name_of(slot))

    def _sole_holder(self, container: Any) -> int | None:
        """A list or dict that a new one replaces can take its contents, if nothing else refers to it."""
        holders = self.reach.holders
        if type(container) not in (list, dict) or sum(v is container for h in holders for v in h.values) > 1:
            return None
        return next((index for index, holder in enumerate(holders) if holder.target is container), None)


def _changed(name: str) -> Unrecordable:
    return Unrecordable(f"it changes `{name}`", "", name)


def _marks(array: Any) -> Any:
    return (geometry(array), array.requires_grad) if isinstance(array, Tensor) else None


def _values(holder: Holder) -> tuple[Any, ...]:
    return holder.access.read(holder.target)[1]


def _store(holder: Holder, values: Iterable[Any]) -> None:
    assert holder.access.write is not None
    holder.access.write(holder.target, (holder.keys, tuple(values)))


def _equal(old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_equal, old, new))
    return old is new or (type(old) is type(new) and type(old) in PLAIN and signed(old) == signed(new))


def _are_numbers(*values: Any) -> bool:
    return all(is_number(plain(each)) for each in values)


def _alike(old: Any, new: Any) -> bool:
    tensors = type(old) is type(new) and issubclass(type(old), Tensor)
    return tensors and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
