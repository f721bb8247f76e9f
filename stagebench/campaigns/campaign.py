"""`Campaign`, in the caller's process, where no idea's code runs."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stagebench.campaigns.board import Board, percent
from stagebench.campaigns.examination import Begun, Examination
from stagebench.campaigns.final import Final
from stagebench.campaigns.ideas import Idea, from_bytes
from stagebench.campaigns.isolation import Isolated
from stagebench.campaigns.ledger import FAILED, TERMS, CampaignLedger, Refusal
from stagebench.campaigns.lineage import Definition, Lineage
from stagebench.campaigns.request import Request
from stagebench.options import STRETCH, Options
from stagebench.runner import shipping
from stagebench.runner.blame import blame
from stagebench.runner.pickling import pickled
from stagebench.runner.pool.nursery import nursery
from stagebench.runner.pool.parcels import Parcel, written
from stagebench.runner.session import StudyResult, called_from_python
from stagebench.runner.suite_session import SuiteResult
from stagebench.spec import Arm, SuiteSpec
from stagebench.statistics.wording import counted, figure
from stagebench.tracks.track import Track
from stagebench_kernels.errors import InputError

_RUN_OPTIONS = ("engine", "seeds", "threads", "device", "precision")


@dataclass(frozen=True, repr=False)
class IdeaResult:
    """`row` is the idea's on the leaderboard. `seen` says that it is from an earlier test."""

    row: dict[str, Any]
    seen: bool

    @property
    def name(self) -> str:
        return self.row["name"]

    @property
    def number(self) -> int:
        return self.row["number"]

    @property
    def verdict(self) -> str:
        """`helps` if it was confirmed. Else `harms`, `no_effect`, `inconclusive`, `mixed` or `failed`."""
        return self.row["verdict"]

    @property
    def error(self) -> str | None:
        return self.row["error"]

    @property
    def folder(self) -> Path | None:
        return self.row["folder"] and Path(self.row["folder"])

    @property
    def report(self) -> dict[str, Any] | None:
        """The contents of its report.json. An idea that failed has none."""
        return json.loads((self.folder / "report.json").read_bytes()) if self.folder else None

    def __repr__(self) -> str:
        row, start = self.row, f"{self.name}: {self.verdict}"
        if self.error:
            return f"{start}: {self.error}"
        seeds = counted(row["seeds"], "seed")
        ending = f"dropped after {seeds}"
        if row["alpha"]:
            ending = f"p = {figure(row['p'])} on {seeds}, at the level {figure(row['alpha'])}"
        effort = "tested before" if self.seen else f"{counted(row['runs'], 'run')}, {row['seconds']} s"
        return f"{start} (gain {percent(row['gain'])} over {row['baseline']}; {ending}; {effort})"


class Campaign:
    """Tests one idea after another against `baseline`, and keeps the record in the folder `out`/`name`.

    on: a Track; None, where the arms have `run`; or a function such as `ladder` or `standard_suite`.
    fdr: the bound on the expected share of false wins, and on the chance that there is any.
    study_keywords: those of `Study`, or of that function.
    """

    def __init__(
        self,
        name: str,
        on: Track | Callable[..., SuiteSpec] | None,
        baseline: Arm,
        fdr: float = 0.1,
        out: str | os.PathLike[str] = "results",
        **study_keywords: Any,
    ) -> None:
        if not isinstance(on, Track | None) and not callable(on):
            raise InputError(f"a campaign is on a Track, None, ladder or standard_suite, not {on!r:.100}")
        if not isinstance(baseline, Arm):
            raise InputError(f"a campaign's baseline is an Arm, not {baseline!r:.100}")
        if not isinstance(fdr, float) or not 0 < fdr < 1:
            raise InputError(f"fdr is a share between 0 and 1, such as 0.1, not {fdr!r}")
        if not isinstance(out, str | os.PathLike):
            raise InputError(f"a campaign keeps its record in a folder, so `out` cannot be {out!r}")
        if study_keywords.get("protocol", "strict") != "strict" or study_keywords.get("controls"):
            raise InputError("a campaign follows the strict protocol, and has no controls")
        self._definition = Definition(name, on, baseline, study_keywords)
        with blame("the campaign", catching=TypeError):
            self._studies = Lineage(self._definition).alone()
        self.name, self.fdr, self.folder = name, fdr, Path(out, name).absolute()

    def test(
        self,
        idea: Arm | str | os.PathLike[str],
        *,
        timeout: float | None = None,
        quiet: bool = False,
        **run_options: Any,
    ) -> IdeaResult:
        """Tests an Arm, or the `idea` of a file, on top of today's baseline. Its failure is a verdict too.

        timeout: the seconds for which it may finish no run. The default is 300, or 20 runs of the baseline.
        run_options: engine, threads, device and precision, as in `Study.run`; and `seeds`, which gives
            a confirmation that many, or the fewest that can reach its level.
        """
        options, given = _test_options(run_options, timeout), Idea.of(idea)
        call = f"test(Arm({idea.name!r}, ...))" if isinstance(idea, Arm) else f"test({os.fspath(idea)!r})"
        with self._ledger() as ledger:
            request, begun = self._request(ledger, call, options, quiet, timeout), None
            both = _parcel((self._definition, None if given.file else idea))
            try:
                with contextlib.closing(Isolated(Examination, request)) as process:
                    for begun in process.call("run", given, both):  # noqa: B007
                        pass
            except Refusal:
                raise
            except InputError as error:
                begun = begun or Begun(ledger.begin(given, None, len(request.accepted)).number, False)
                with ledger.transaction():
                    ledger.conclude(begun.number, verdict=FAILED, error=str(error))
            finally:
                board = _published(ledger)
        assert begun is not None
        return IdeaResult(board.row(board.entries[begun.number - 1]), begun.seen)

    def accept(self, name: str | int) -> None:
        """Makes the latest idea of that name, or that of a test's number, the baseline. It must have won."""
        with self._ledger() as ledger:
            with ledger.transaction():
                entries = ledger.entries()
                found = [e for e in entries if e.name == name] or [
                    e for e in entries if f"{e.number}" == f"{name}"
                ]
                if not found:
                    raise InputError(f"no idea named {name!r} has been tested in this campaign")
                ledger.accept(found[-1])
            _published(ledger)

    def leaderboard(self) -> list[dict[str, Any]]:
        """A dict for each test, the best first."""
        with self._ledger() as ledger:
            return Board.of(ledger).rows()

    def board(self) -> Board:
        """It writes the page anew."""
        with self._ledger() as ledger:
            return _published(ledger)

    def confirm(self, *, quiet: bool = False, **run_options: Any) -> StudyResult | SuiteResult:
        """Ends the campaign with a study of the final baseline against the first, on the test split.

        run_options: engine, threads, device, precision, seeds and resume, as in `Study.run`.
        """
        _check_names("confirm", run_options, [*_RUN_OPTIONS, "resume"])
        options = Options(out=self.folder, **run_options)
        with self._ledger() as ledger:
            if not (request := self._request(ledger, "confirm()", options, quiet)).accepted:
                raise InputError("no idea has been accepted, so there is nothing to confirm")
            try:
                with contextlib.closing(Isolated(Final, request)) as process:
                    [result] = process.call("run", callable(self._definition.on))
            finally:
                _published(ledger)
        return from_bytes(result)

    def _request(
        self, ledger: CampaignLedger, call: str, options: Options, quiet: bool, timeout: float | None = None
    ) -> Request:
        provenance = replace(called_from_python(options), how_to_run=f"campaign.{call}")
        if (patched := shipping.patched_name()).startswith(("torch.", "numpy.")):
            raise InputError(
                f"your code has replaced `{patched}`, but a campaign trains in processes of its own, which "
                f"would lack that: build it into the baseline, or into an idea's file"
            )
        nursery().preload("stagebench.campaigns.preloaded")
        sent = _parcel(self._definition), shipping.torch_settings()
        return Request(self.folder, self.fdr, ledger.accepted(), *sent, options, provenance, quiet, timeout)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[CampaignLedger]:
        """What a changed baseline or changed data would spoil is checked by training a saved run again."""
        tasks = {study.name: study.prefers_higher for study in self._studies}
        terms = {"fdr": self.fdr, "baseline": self._definition.baseline.name, "tasks": tasks}
        with contextlib.closing(CampaignLedger(self.folder)) as ledger:
            for key, first in ledger.settle(TERMS, terms).items():
                if terms[key] != first:
                    raise InputError(
                        f"the campaign in {self.folder} began with the {key} {first!r}, not {terms[key]!r}: "
                        f"go back to that, or start a campaign under a new name"
                    )
            yield ledger


def _check_names(method: str, given: dict[str, Any], known: Sequence[str]) -> None:
    for name in given.keys() - {*known}:
        raise InputError(f"a campaign's {method} takes {', '.join(known)} and quiet, but not {name}")


def _test_options(given: dict[str, Any], timeout: float | None) -> Options:
    _check_names("test", given, [*_RUN_OPTIONS, "timeout"])
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise InputError(f"timeout is a number of seconds above 0, not {timeout!r}")
    options = Options(**given)
    if isinstance(options.seeds, int) and options.seeds > STRETCH:
        raise InputError(f"a confirmation has {STRETCH} seeds at most, not {options.seeds}")
    return replace(options, seeds=None) if options.seeds == "auto" else options


def _parcel(value: Any) -> Parcel:
    with blame("cannot send the campaign to a process of its own"):
        return written(pickled(value, shares_files=True), nursery().folder)


def _published(ledger: CampaignLedger) -> Board:
    """In a transaction, so that an older page never replaces a newer one."""
    with ledger.transaction():
        (board := Board.of(ledger)).write_page()
    return board
