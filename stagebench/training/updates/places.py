"""Where an update keeps its state: tensors, and numbers among the user's own objects."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagebench.training.guard.objects import Access, Contents
from stagebench.training.guard.reach import Holder
from stagebench.training.guard.snapshot import Difference, Snapshot, is_same
from stagebench.training.guard.values import geometry, storage_of
from stagebench.training.guard.watch import Refused, Retry
from stagebench.training.process import capture
from stagebench.training.updates.counters import could_count
from stagebench.training.updates.numbers import Log, is_number, plain
from stagebench_kernels.compiler.trace.measured import Measured

CLOCKS = 2  # the first cells, which hold the step and the lr factor


class Position(NamedTuple):
    """Of a value in one of the snapshot's holders."""

    holder: int
    offset: int
    item: int = -1  # within a tuple or a list of numbers, such as `betas`, which a change replaces as a whole

    def get(self, values: Sequence[Any]) -> Any:
        return values[self.offset] if self.item < 0 else values[self.offset][self.item]

    def put(self, values: list[Any], value: Any) -> None:
        old, item = values[self.offset], self.item
        values[self.offset] = value if item < 0 else type(old)([*old[:item], value, *old[item + 1 :]])


Cell = Position | Tensor


class Changes(NamedTuple):
    numbers: dict[Position, Any]  # every cell's, and any other that has changed
    tensors: dict[Position, Tensor]  # new ones in the places of old ones
    replaced: set[Position]  # those, and the places with a new container
    other: str  # names a change of any other kind


def _read_handle(handle: Any) -> Contents:
    names = tuple([name for name in vars(handle) if name[0] != "_" and name != "observations"])
    return (*names, "evaluated"), (*map(vars(handle).get, names), handle.evaluated)


def _write_handle(handle: Any, contents: Contents) -> None:
    for name in _read_handle(handle)[0][:-1]:
        delattr(handle, name)
    for name, value in zip(*contents, strict=True):
        setattr(handle, name, value)


class Places:
    """Numbers the tensors and the cells. A cell holds a number that changes by step, or is a counter."""

    def __init__(self, roots: Iterable[Any], handle: Any, model: nn.Module) -> None:
        self.snapshot = snapshot = Snapshot(())
        if handle is not None:  # as far as a hook can see into it
            snapshot.objects[id(handle)], access = handle, Access(_read_handle, _write_handle)
            snapshot.add_attributes(Holder(handle, handle, access, *_read_handle(handle)), vars(handle))
        snapshot.add([*roots, handle and handle.evaluated])
        self.tensors: list[Tensor] = list(model.parameters())
        self.parameters = len(self.tensors)
        self.tensors += model.buffers()
        self.owned = len(self.tensors)
        self.cells: list[Cell] = []
        self.counters: dict[int, int] = {}  # cells, by storage
        # Python floats that the data decides, each with the place that holds it while an engine takes steps.
        self.measured: dict[Position, Tensor] = {}
        self._numbers = {storage_of(tensor): place for place, tensor in enumerate(self.tensors)}
        self._uncounted: set[int] = set()  # storages that seemed to be counters, and take data

    @property
    def positions(self) -> dict[Position, int]:
        """The cells that are no counters, with their numbers."""
        return {cell: index for index, cell in enumerate(self.cells, CLOCKS) if isinstance(cell, Position)}

    @property
    def changing(self) -> set[Position]:
        """Of all numbers that change by step."""
        return self.positions.keys() | self.measured.keys()

    def owns(self, tensor: Tensor) -> bool:
        """Whether it is a parameter or a buffer of the model."""
        place = self._numbers.get(storage_of(tensor), self.owned)
        return place < self.owned and self.tensors[place] is tensor

    def number_of(self, tensor: Tensor) -> int:
        for table, name in self.snapshot.computed:
            if isinstance(table.get(name), Tensor) and storage_of(table[name]) == storage_of(tensor):
                raise Refused(f"it reads the attribute `{name}`, which the step computes")
        if id(tensor) not in self.snapshot.objects and all(x is not tensor for x in self.measured.values()):
            raise Refused("it uses a tensor that is neither the run's nor made by a PyTorch call")
        if tensor.layout is not torch.strided or tensor.is_complex():
            raise Refused(f"`{self.snapshot.name_of(tensor)}` is sparse or complex")
        place = self._numbers.setdefault(storage_of(tensor), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        if tensor is not self.tensors[place] and geometry(tensor) != geometry(self.tensors[place]):
            raise Refused(f"`{self.snapshot.name_of(tensor)}` is a view of another tensor")
        return place

    def counter_of(self, tensor: Tensor) -> int | None:
        storage = storage_of(tensor)
        if storage in self._numbers or storage in self._uncounted or id(tensor) not in self.snapshot.objects:
            return None
        if any(table.get(name) is tensor for table, name in self.snapshot.computed):
            return None
        if storage not in self.counters and tensor.layout is torch.strided and could_count(tensor):
            self.counters[storage] = CLOCKS + len(self.cells)
            self.cells.append(tensor)
        return self.counters.get(storage)

    def stop_counting(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self.counters:
            self._uncounted.add(storage_of(tensor))

    def cells_for(self, numbers: dict[Position, Any]) -> dict[int, Any]:
        """The new numbers by cell. Raises Retry if the recording took one of them for a constant."""
        positions = self.positions
        new = [at for at, number in numbers.items() if type(number) is Measured and at not in self.measured]
        self.measured |= {at: torch.zeros((), dtype=torch.float64, device="cpu") for at in new}
        numbers = {at: number for at, number in numbers.items() if at not in self.measured}
        if not new and numbers.keys() <= positions.keys() and self._uncounted.isdisjoint(self.counters):
            return {positions[at]: number for at, number in numbers.items()}
        self.cells, self.counters = [*sorted(numbers)], {}
        raise Retry

    def read(self) -> list[tuple[Cell, Any]]:
        """The cells, and then the measured numbers."""
        values = {at.holder: self.values_of(at.holder) for at in self.changing}
        cells = (*self.cells, *self.measured)
        return [(x, x.get(values[x.holder]) if isinstance(x, Position) else x.item()) for x in cells]

    def load_measured(self) -> None:
        for at, tensor in self.measured.items():
            tensor.fill_(at.get(self.values_of(at.holder)))

    def store_measured(self) -> None:
        self.write([(at, tensor.item()) for at, tensor in self.measured.items()])

    def write(self, numbers: Iterable[tuple[Cell, Any]]) -> None:
        for cell, number in numbers:
            if isinstance(cell, Position):
                holder, values = self.snapshot.holders[cell.holder], list(self.values_of(cell.holder))
                cell.put(values, number)
                holder.access.write(holder.target, (holder.keys, tuple(values)))  # type: ignore[misc]
            else:
                cell.data.fill_(number)

    def values_of(self, index: int) -> tuple[Any, ...]:
        holder = self.snapshot.holders[index]
        return holder.access.read(holder.target)[1]

    def held(self) -> Iterator[tuple[Position, Tensor]]:
        for number, holder in enumerate(self.snapshot.holders):
            for index, value in enumerate(holder.values):
                if issubclass(type(value), Tensor):
                    yield Position(number, index), value

    def name_of(self, at: Position | int) -> str:
        """Of what is at a position, or of a tensor by its id."""
        if isinstance(at, int):
            return self.snapshot.name_of(self.snapshot.objects[at])
        return self.snapshot.name_at(Difference(at.holder, at.offset, None))

    def change(self) -> str:
        """Names something that the tapes took for granted, and that has changed."""
        numbers, tensors, _, other = self.changes(replacing=False)
        for at in () if other else (*tensors, *numbers.keys() - self.changing):
            return self.name_of(at)
        return other or self.snapshot.moved_tensor()

    def changes(self, replacing: bool = True) -> Changes:
        """With `replacing`, a new list or dict counts as the old one with other contents."""
        snapshot, holders, positions = self.snapshot, self.snapshot.holders, self.changing
        differing = {difference.holder for difference in snapshot.differences()}
        indices = sorted(differing.union(at.holder for at in positions))
        contents = {index: holders[index].access.read(holders[index].target) for index in indices}
        numbers, tensors, replaced = dict[Position, Any](), dict[Position, Tensor](), set[Position]()
        for index in indices:  # grows as it goes. A new container has the last word on the old one's contents
            numbers = {at: each for at, each in numbers.items() if at.holder != index}
            tensors = {at: each for at, each in tensors.items() if at.holder != index}
            for difference in snapshot.compare(index, contents[index]):
                at, new = Position(index, difference.position or 0), difference.value
                old: Any = None if difference.position is None else holders[index].values[at.offset]
                if _are_numbers(old, new):
                    numbers[at] = new
                elif _are_alike(old, new):
                    tensors[at] = new
                elif self._are_rows(old, new):
                    items = [item for item in range(len(old)) if not is_same(old[item], new[item])]
                    numbers |= {at._replace(item=item): new[item] for item in items}
                elif replacing and type(old) is type(new) and (inner := self._sole_holder(old)) is not None:
                    contents[inner] = holders[inner].access.read(new)
                    indices.append(inner)
                    replaced.add(at)
                else:
                    return Changes({}, {}, set(), snapshot.name_at(difference))
        numbers |= {at: at.get(contents[at.holder][1]) for at in positions}
        return Changes(numbers, tensors, replaced | tensors.keys(), snapshot.other_change())

    def outcome(self) -> dict[Any, Tensor]:
        """For the audit: the cells, and the tensors beyond the model's or the new ones in their places."""
        numbers, tensors, _, other = self.changes()
        new = {id(tensor): tensors[at] for at, tensor in self.held() if at in tensors} if tensors else {}
        kept = [*self.tensors[self.owned :], *(cell for cell in self.cells if isinstance(cell, Tensor))]
        holding = set(map(id, self.measured.values()))
        found: dict[Any, Tensor] = {id(x): new.get(id(x), x) for x in kept if id(x) not in holding}
        found |= {at: torch.tensor(x, dtype=torch.float64, device="cpu") for at, x in numbers.items()}
        return found | ({f"update of `{other}`": torch.zeros(())} if other else {})

    @contextmanager
    def restored(self, log: Log | None = None) -> Iterator[None]:
        """Takes back what the block does to Python's objects. With a log, the cells hold stand-ins."""
        numbers, generators = self.read(), capture(self.tensors[0].device)
        cells = [
            (index, *pair) for index, pair in enumerate(numbers, CLOCKS) if isinstance(pair[0], Position)
        ]
        if log:
            self.load_measured()
            self.write([(at, log.read(index, x)) for index, at, x in cells if at not in self.measured])
            self.write([(at, Measured(tensor)) for at, tensor in self.measured.items()])
        try:
            yield
        finally:
            generators.restore()
            self.snapshot.restore()
            self.write([(cell, number) for _, cell, number in cells])

    def _are_rows(self, old: Any, new: Any) -> bool:
        """Whether both are tuples or lists of numbers, and the old one is never edited in place."""
        if type(old) is not type(new) or type(old) not in (tuple, list) or len(old) != len(new):
            return False
        edited = any(self.snapshot.holders[at.holder].target is old for at in self.changing)
        return _are_numbers(*old, *new) and not edited

    def _sole_holder(self, container: Any) -> int | None:
        """A list or dict that a new one replaces can take its contents, if nothing else refers to it."""
        holders = self.snapshot.holders
        if type(container) not in (list, dict) or sum(v is container for h in holders for v in h.values) > 1:
            return None
        return next((index for index, holder in enumerate(holders) if holder.target is container), None)


def _are_numbers(*values: Any) -> bool:
    return all(type(each) is Measured or is_number(plain(each)) for each in values)


def _are_alike(old: Any, new: Any) -> bool:
    tensors = type(old) is type(new) and issubclass(type(old), Tensor)
    return tensors and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
