"""Progress and announcements, on stderr."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from stagebench.command import printable


class Display:
    """A bar in a terminal. A log or a notebook gets one line for each batch of runs."""

    def __init__(self, study: str, quiet: bool = False) -> None:
        self._study = study
        self._quiet = quiet
        self._said: set[str] = set()
        self._requested = 0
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
        self._task = self._bar.add_task(study, total=0)

    @contextlib.contextmanager
    def showing(self, planned_runs: int) -> Iterator[None]:
        self._bar.update(self._task, total=planned_runs)
        with self._bar if self._console.is_interactive and not self._quiet else contextlib.nullcontext():
            yield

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
        self._bar.update(self._task, total=max(self._bar.tasks[0].total or 0, self._requested), advance=saved)
        if new and not self._quiet and not self._console.is_interactive:
            self._console.out(
                f"{self._study}: training {new} runs" + f" of {epochs} epochs" * bool(epochs), highlight=False
            )

    def advance(self, runs: float) -> None:
        self._bar.advance(self._task, runs)
