"""One arm's configs with their values on the tuning seeds: which leads, and which are still in doubt."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

import numpy as np

from stagebench.runner.runs import Result
from stagebench.runner.spaces import Config, Space, Tried
from stagebench.statistics import Rule
from stagebench.statistics.noise import noise_of
from stagebench.statistics.summary import as_losses

_MOST_TIED = 64  # configs that are looked at; each look goes through the whole grid
_REACH = 1.5  # standard errors by which a config may be better than it looks
# To share the anchor's config, an arm gives up this much at most, whichever is more:
_MOST_CONCEDED = 5  # margins
_LUCK = 4  # standard errors of the anchor's own gap between the two configs
_DIFFERENT = 0.01  # the level at which two arms count as preferring different configs
_SUGGESTIVE = 0.2  # and that at which more seeds are to find out


@dataclass(eq=False)
class Entry:
    """A config, and its results on the first of the tuning seeds."""

    config: Config
    seeds: int  # how many it is to have
    results: list[Result] = field(default_factory=list)
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))  # lower is better; infinite if diverged
    out: bool = False  # of the race

    @property
    def mean(self) -> float:
        return float(np.sum(self.losses / len(self.losses)))


class Race:
    def __init__(self, space: Space, rule: Rule, seeds: int) -> None:
        """A config starts with so many `seeds`."""
        self.space, self._rule, self._first_seeds = space, rule, seeds
        self._entries: dict[str, Entry] = {}
        self.add(space.opening())
        self.choice = self.entries[0]

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    @property
    def configs(self) -> list[Config]:
        return [entry.config for entry in self._entries.values()]

    @property
    def tried(self) -> Tried:
        firsts = [entry.losses[: self._first_seeds] for entry in self.entries if len(entry.losses)]
        return Tried(self.configs, [float(np.sum(each / len(each))) for each in firsts], self.choice.config)

    def add(self, configs: Iterable[Config], up_to: float = math.inf) -> bool:
        """Those that are new, until the race has so many. Returns whether there were any."""
        before, offered = len(self._entries), iter(configs)
        while len(self._entries) < up_to and (config := next(offered, None)) is not None:
            self._entries.setdefault(_key(config), Entry(config, self._first_seeds))
        return len(self._entries) > before

    def record(self, entry: Entry, results: list[Result]) -> None:
        entry.results = results
        entry.losses = np.array(as_losses([result.value for result in results], self._rule.higher_is_better))

    def leader(self, inner_ties: bool = True) -> Entry:
        """The best of those with the most seeds. An exact tie is no reason to look past an edge."""
        most = max(len(entry.losses) for entry in self.entries)
        means = {entry: entry.mean for entry in self.entries if len(entry.losses) == most}
        lowest = min(means.values())
        best = [entry for entry, mean in means.items() if mean == lowest]
        if not inner_ties or len(best) == 1 or lowest == math.inf:
            return best[0]
        inner = (entry for entry in best[:_MOST_TIED] if not self.space.beyond(self.configs, entry.config))
        return next(inner, best[0])

    def margin(self) -> float:
        values = [result.value for result in self.leader().results]
        return self._rule.margin * self._rule.yardstick(values, ()).size

    def narrow(self, most_seeds: int) -> bool:
        """Gives more seeds to the configs that may yet beat the leader by the margin, half at most."""
        leader = self.leader()
        others = [entry for entry in self.entries if entry is not leader and entry.mean < math.inf]
        if leader.mean == math.inf:  # it diverged on a later seed, and so did all that came as far
            return bool(others) and give(leader.seeds, [min(others, key=lambda entry: entry.mean)])
        gaps = {entry: _gap(entry, leader) for entry in others if not entry.out}
        ranked = sorted(gaps, key=lambda entry: gaps[entry].mean)
        # Two seeds can agree by chance, so a config's noise counts as no less than is usual here.
        usual, margin = median_low([gap.se for gap in gaps.values()] or [0]), self.margin()
        doubtful = [
            entry
            for entry in ranked
            if gaps[entry].mean < max(0, _REACH * max(gaps[entry].se, usual) - margin)
        ][: max(1, len(gaps) // 2)]
        for entry in set(ranked) - set(doubtful):
            entry.out = True
        if not doubtful or give(leader.seeds, doubtful):  # a newcomer catches up first
            return bool(doubtful)
        return give(min(2 * leader.seeds, most_seeds), [leader, *doubtful])

    def tie_with(self, anchor: "Race") -> "Tie | None":
        """Where this arm's leader is not the anchor's choice, and luck may be the reason."""
        own, theirs = self.leader(), anchor.choice
        keys = [
            key
            for key in self._keys() & anchor._keys()
            if self._has_tried(key, theirs) and anchor._has_tried(key, own)
        ]
        shared, mirrored = self._moved(own, theirs, keys), anchor._moved(theirs, own, keys)
        if shared is None or mirrored is None or shared is own:
            return None
        four = (shared, own, mirrored, theirs)
        seeds = min(len(entry.losses) for entry in four)
        if seeds < 2 or any(entry.mean == math.inf for entry in four):
            return None
        # Luck that a seed and a config give both arms alike cancels in the contrast. Where the anchor is
        # erratic at the other config, only this arm's own gap shows the difference.
        own_gap, their_gap = np.diff([entry.losses[:seeds] for entry in four], axis=0)[::2]
        p = min(
            noise_of(gap.tolist(), None).p_value(float(gap.mean())) for gap in (own_gap + their_gap, own_gap)
        )
        if p < _DIFFERENT:  # on two seeds, an accuracy often has the very same gap by chance
            return Tie(own, four, seeds, True) if seeds == self._first_seeds else None
        cost, margin = _gap(shared, own).mean, self.margin()
        is_luck = cost <= max(_MOST_CONCEDED * margin, _LUCK * _gap(mirrored, theirs).se)
        # Even a cost below the margin can be significant in the comparison, if the seeds agree on it.
        matters = cost > margin or (p < _SUGGESTIVE and cost > margin / 4)
        return Tie(shared if is_luck else own, four, seeds, matters)

    def liked_by(self, rival: "Race") -> Iterator[Config]:
        """This arm's leader with the values of each of the rival's configs, its leader first.

        Only keys are moved whose values each arm may take from the other, so that `tie_with` finds both.
        """
        own, leader = self.leader().config, rival.leader()
        keys = [
            key
            for key in own.keys() & leader.config.keys()
            if self.space.allows(key, leader.config[key]) and rival.space.allows(key, own[key])
        ]
        measured = [entry for entry in rival.entries if len(entry.losses)]
        for entry in sorted(measured, key=lambda each: (each is not leader, each.mean)):
            theirs = {key: entry.config[key] for key in keys if key in entry.config}
            if all(self.space.allows(*item) for item in theirs.items()):
                yield {**own, **theirs}

    def _keys(self) -> set[str]:
        return {key for config in self.configs for key in config}

    def _has_tried(self, key: str, like: Entry) -> bool:
        return any(config.get(key) == like.config.get(key) for config in self.configs)

    def _moved(self, entry: Entry, to: Entry, keys: list[str]) -> Entry | None:
        """The entry that has the other's values for these keys, if it was tried."""
        kept = {key: value for key, value in entry.config.items() if key not in keys}
        return self._entries.get(_key(kept | {key: to.config[key] for key in keys if key in to.config}))


class Tie(NamedTuple):
    """The arm's `choice` for now, and whether it `matters` enough to spend more seeds on."""

    choice: Entry
    entries: tuple[Entry, ...]  # of both arms, whose next seeds could break it
    seeds: int
    matters: bool


def give(seeds: int, entries: Iterable[Entry]) -> bool:
    """Returns whether any had fewer."""
    short = [entry for entry in entries if entry.seeds < seeds]
    for entry in short:
        entry.seeds = seeds
    return bool(short)


class _Gap(NamedTuple):
    mean: float
    se: float


def _gap(entry: Entry, leader: Entry) -> _Gap:
    """On the seeds that both have, two or more."""
    seeds = min(len(entry.losses), len(leader.losses))
    with np.errstate(all="ignore"):
        gaps = entry.losses[:seeds] - leader.losses[:seeds]
        return _Gap(float(gaps.mean()), float(gaps.std(ddof=1)) / math.sqrt(seeds))


def _key(config: Config) -> str:
    return json.dumps(sorted(config.items()))
