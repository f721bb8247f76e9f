"""The roles that a user gives the columns of a file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stagebench.tables.located import choose
from stagebench_kernels.errors import InputError

FEW_CATEGORIES = 20

Role = str | Literal[False] | None  # a column, none, or left open


@dataclass(frozen=True)
class Selection:
    """Without `features`, every column that has no other role is one. `listed` keeps the user's own list."""

    targets: Sequence[str]
    features: Sequence[str]
    ignore: Sequence[str]
    categories: Sequence[str]
    group: Role
    time: Role
    ordered: bool
    listed: Sequence[str] = ()

    @cached_property
    def named(self) -> set[str]:
        """The columns whose role is settled."""
        return {*self.targets, *self.listed, *self.categories, *self.roles}

    @property
    def roles(self) -> list[str]:
        return [name for name in (self.group, self.time) if name]

    def among(self, names: Collection[str], complaint: str) -> "Selection":
        """With each name as the file spells it, and the features filled in."""
        targets, ignore, categories, listed = (
            list(dict.fromkeys(choose(name, names, complaint) for name in given))
            for given in (self.targets, self.ignore, self.categories, self.features)
        )
        group, time = (role and choose(role, names, complaint) for role in (self.group, self.time))
        roles: dict[Role, str] = {}
        given: dict[str, Sequence[Role]] = {
            "a feature": listed,
            "a target": targets,
            "the group": [group],
            "the time": [time],
        }
        for role, columns in given.items():
            for name in filter(None, columns):
                if roles.setdefault(name, role) != role:
                    raise InputError(f"{name!r} cannot be both {roles[name]} and {role}")
        features = [name for name in listed or names if name not in (*targets, *ignore, group, time)]
        return Selection(targets, features, ignore, categories, group, time, self.ordered, listed).checked()

    def checked(self) -> "Selection":
        if not self.targets or not self.features:
            raise InputError("a track needs at least one target and one feature")
        return self
