"""Times rivals side by side, so that the machine's moods fall on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from bench.results import Ratio, Results


class Race:
    def __init__(self, benchmark: Any, results: Results, source: str, finished: Results) -> None:
        self._benchmark = benchmark
        self._results = results
        self._finished = finished
        self._source = source
        self._benchmark_used = False
        self.timed: bool = not benchmark.disabled
        self.samples: dict[str, list[float]] = {}

    def __call__(
        self, rivals: Mapping[str, Callable[[], object]], rounds: int = 5, warm_up: bool = True
    ) -> dict[str, float]:
        """Each rival's median seconds, over rounds in which they take turns."""
        self.samples = {name: [] for name in rivals}

        def one_round() -> None:
            for name, rival in rivals.items():
                start = time.perf_counter()
                rival()
                self.samples[name].append(time.perf_counter() - start)

        if self.timed and warm_up:
            for rival in rivals.values():
                rival()
        self.repeat(one_round, rounds)
        return {name: statistics.median(seconds) for name, seconds in self.samples.items()}

    def repeat(self, one_round: Callable[[], object], rounds: int) -> None:
        """Runs the rounds, or just one if untimed. pytest-benchmark can watch one such series a test."""
        if self._benchmark_used:
            for _ in range(rounds if self.timed else 1):
                one_round()
        else:
            self._benchmark_used = True
            self._benchmark.pedantic(one_round, rounds=rounds)

    def record(
        self, name: str, ratio: float, target: float | None = None, at_most: float | None = None
    ) -> None:
        self._results.ratios[name] = Ratio(float(ratio), target, at_most, self._source)

    def earlier(self, name: str) -> float | None:
        """A ratio that a finished section has recorded."""
        return self._finished.ratios[name].value if name in self._finished.ratios else None

    def note(self, name: str, value: float) -> None:
        self._results.notes[name] = float(value)

    def close(self) -> None:
        if not self._benchmark_used:  # pytest-benchmark warns of a fixture that timed nothing
            self.repeat(lambda: None, 1)
