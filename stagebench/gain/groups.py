"""The groups that gains come from. Both number their elements from 0, the identity, to order - 1."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

from stagebench_kernels.errors import InputError

# An int for Cyclic, a pair of ints for Dihedral.
Gain = Any
Edge = tuple[int, int, Gain]


def whole_number(value: object, name: str, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if least is not None and int(value) < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    return int(value)


@dataclass(frozen=True)
class Cyclic:
    """The integers modulo k under addition. A gain is an integer."""

    k: int
    identity: ClassVar[int] = 0
    is_cyclic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number(self.k, "k of a cyclic group", least=1))

    @property
    def order(self) -> int:
        return self.k

    def element(self, index: int) -> Gain:
        return index

    def index(self, gain: Gain) -> int:
        return gain

    def reduce(self, gain: object) -> Gain:
        """Checks a user's gain and returns its standard form."""
        return whole_number(gain, f"a gain in Cyclic({self.k})") % self.k

    def multiply(self, left: Gain, right: Gain) -> Gain:
        return (left + right) % self.k

    def invert(self, gain: Gain) -> Gain:
        return -gain % self.k

    def generate_cyclic_group(self, gains: Iterable[Gain]) -> bool:
        return True


@dataclass(frozen=True)
class Dihedral:
    """The 2k symmetries of a regular k-gon. The gain (a, f) is r^a s^f, for a rotation r and a mirror s."""

    k: int
    identity: ClassVar[tuple[int, int]] = (0, 0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number(self.k, "k of a dihedral group", least=1))

    @property
    def order(self) -> int:
        return 2 * self.k

    @property
    def is_cyclic(self) -> bool:
        return self.k == 1

    def element(self, index: int) -> Gain:
        return index % self.k, index // self.k

    def index(self, gain: Gain) -> int:
        return gain[0] + self.k * gain[1]

    def reduce(self, gain: Any) -> Gain:
        """Checks a user's gain and returns its standard form."""
        try:
            turns, flip = gain
        except (TypeError, ValueError):
            turns = flip = None
        if not (isinstance(turns, Integral) and isinstance(flip, Integral) and int(flip) in (0, 1)):
            raise InputError(
                f"a gain in Dihedral({self.k}) must be (a, f), a whole number and 0 or 1, not {gain!r}"
            )
        return int(turns) % self.k, int(flip)

    def multiply(self, left: Gain, right: Gain) -> Gain:
        (a, f), (b, g) = left, right
        return (a - b if f else a + b) % self.k, f ^ g  # s r = r^-1 s

    def invert(self, gain: Gain) -> Gain:
        return gain if gain[1] else (-gain[0] % self.k, 0)

    def generate_cyclic_group(self, gains: Iterable[Gain]) -> bool:
        """The cyclic subgroups are those of rotations alone, and those of a single mirror."""
        generators = set(gains) - {self.identity}
        return len(generators) <= 1 or not any(flip for _, flip in generators)


Group = Cyclic | Dihedral
