"""Progress and announcements, on stderr."""

import contextlib
import datetime
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from stagebench.command import printable
from stagebench.runner.runs import Result, StudyJob
from stagebench.statistics.wording import figure

_shown: list[Progress] = []  # once for each study that it shows


class Display:
    """A bar in a terminal. Elsewhere a line for each batch of runs, and in a log for each run too."""

    def __init__(self, study: str, quiet: bool = False) -> None:
        self._study = study
        self._quiet = quiet
        self._said: set[str] = set()
        self._total = self._requested = self._finished = self._reused = 0
        self._started = time.monotonic()
        self._console = Console(stderr=True, force_jupyter=False)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.completed:.0f}/{task.total} runs"),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(study, visible=False)

    @contextlib.contextmanager
    def showing(self, planned_runs: int) -> Iterator[None]:
        """Studies that overlap show their bars together."""
        self._total, self._started = planned_runs, time.monotonic()
        if not self._console.is_interactive or self._quiet:
            yield
            return
        self._bar = _shown[0] if _shown else self._bar
        self._console, self._task = self._bar.console, self._bar.add_task(self._study, total=planned_runs)
        _shown.append(self._bar)
        try:
            self._bar.start()
            yield
        finally:
            self._bar.update(self._task, visible=False)
            _shown.pop()
            if not _shown:
                self._bar.stop()

    def say(self, line: str) -> None:
        """Each line once, however many runs have cause for it."""
        if line not in self._said:
            self._said.update([line, *line.splitlines()])
            self._console.out(printable(f"{self._study}: {line}"), highlight=False)

    def mention(self, line: str) -> None:
        """News that a quiet run does without."""
        if not self._quiet:
            self.say(line)

    def begin(self, new: int, saved: int, epochs: int = 0) -> None:
        """`epochs` is a budget that is being tried."""
        if epochs:
            self._bar.update(self._task, description=f"{self._study}, {epochs} epochs")
        self._requested += new + saved
        self._reused += saved
        self._total = max(self._total, self._requested)
        self._bar.update(self._task, total=self._total, advance=saved)
        if new and not self._quiet and not self._console.is_interactive:
            self._console.out(
                f"{self._study}: training {new} runs" + f" of {epochs} epochs" * bool(epochs), highlight=False
            )

    def finish(self, job: StudyJob, result: Result) -> None:
        """The time left is that of the runs planned so far, at the pace so far."""
        self._finished += 1
        if self._quiet or self._console.is_interactive or "ipykernel" in sys.modules:
            return
        done, total = self._finished + self._reused, self._total
        seconds = (total - done) * (time.monotonic() - self._started) / self._finished
        progress = f"{done}/{total} runs, {datetime.timedelta(seconds=round(seconds))} left"
        line = f"{self._study}: {progress}: {job}: {figure(result.value, 'diverged')}"
        self._console.out(printable(line), highlight=False)

    def advance(self, runs: float) -> None:
        self._bar.advance(self._task, runs)
