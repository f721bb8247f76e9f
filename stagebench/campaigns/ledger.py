"""A campaign's tests and runs, in a SQLite file that several processes may use at once.

Each change is one transaction, so a killed process leaves a test unfinished, and nothing worse.
"""

import contextlib
import dataclasses
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagebench.campaigns import levels
from stagebench.campaigns.ideas import Idea
from stagebench_kernels.errors import InputError

FILE_NAME = "campaign.sqlite"
FORMAT_VERSION = 1
WINS, FAILED, UNFINISHED = "helps", "failed", "unfinished"
# Facts: what the campaign began with; by task, the epochs that were found and those tried; that `confirm` has
# begun; and what it found, in the folder of that name.
TERMS, BUDGETS, CLOSED, FINAL = "terms", "budgets", "closed", "final"
_TABLES = (
    "facts (name TEXT PRIMARY KEY, value TEXT)",
    "tests (number INTEGER PRIMARY KEY, entry TEXT, code BLOB)",
    "runs (owner TEXT, setting TEXT, job TEXT, result TEXT, PRIMARY KEY (owner, setting, job))",
)
_PATIENCE_S = 120  # for another process's transaction


class Refusal(InputError):
    """A fault of the campaign's, which is no verdict on the idea."""


@dataclass
class Entry:
    """One idea against one baseline: that after `generation` ideas were accepted.

    tasks: by name, the `baseline`'s mean on the screening seeds, the idea's paired `difference` from it, and
        the idea's best `config`.
    grant: the fields of a `levels.Grant`, once it has passed the screen.
    """

    number: int
    name: str
    generation: int
    digest: str | None = None
    file: str | None = None
    python: str = ""
    verdict: str = UNFINISHED
    error: str | None = None
    accepted: bool = False
    grant: dict[str, Any] | None = None
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    seeds: int = 0
    p: float | None = None
    runs: int = 0
    baseline_runs: int = 0
    seconds: float = 0.0
    folder: str | None = None  # of its report, from the campaign's

    @property
    def has_verdict(self) -> bool:
        return self.verdict not in (UNFINISHED, FAILED)


class CampaignLedger:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / FILE_NAME
        with self._reported():
            folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.path, timeout=_PATIENCE_S, isolation_level=None)
        if self._format() == 0:
            with self.transaction():
                for table in _TABLES * (self._format() == 0):
                    self._execute(f"CREATE TABLE {table}")
                    self._execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if (found := self._format()) != FORMAT_VERSION:
            self.close()
            raise Refusal(
                f"{self.path} has format {found}, and this stagebench reads up to format {FORMAT_VERSION}: "
                f"use the version that wrote it"
            )

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """No other process writes meanwhile."""
        self._execute("BEGIN IMMEDIATE")
        try:
            yield
            self._execute("COMMIT")
        finally:
            self._database.rollback()

    def fact(self, name: str) -> Any:
        return next(iter(self._values("SELECT value FROM facts WHERE name = ?", name)), None)

    def settle(self, name: str, value: Any) -> Any:
        """Returns the value that the fact was first given."""
        if self.fact(name) is None:  # so that a folder that is only to be read need not be written
            self._execute("INSERT OR IGNORE INTO facts VALUES (?, ?)", name, json.dumps(value))
        return self.fact(name)

    def record(self, name: str, value: Any) -> None:
        self._execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))

    def entries(self) -> list[Entry]:
        return [Entry(**fields) for fields in self._values("SELECT entry FROM tests ORDER BY number")]

    def entry(self, number: int) -> Entry:
        return Entry(**self._values("SELECT entry FROM tests WHERE number = ?", number)[0])

    def accepted(self) -> list[Entry]:
        return [entry for entry in self.entries() if entry.accepted]

    def idea_of(self, entry: Entry) -> Idea:
        [[code]] = self._execute("SELECT code FROM tests WHERE number = ?", entry.number)
        return Idea(entry.name, code, entry.file, entry.python)

    def begin(self, idea: Idea, digest: str | None, generation: int) -> Entry:
        """The entry that the idea has against that baseline, or else a new one."""
        with self.transaction():
            entries, is_closed = self.entries(), self.fact(CLOSED)
            for entry in reversed([each for each in entries if digest and each.digest == digest]):
                is_part_of_it = entry.accepted and entry.name == idea.name
                if (entry.generation == generation or is_part_of_it or is_closed) and entry.has_verdict:
                    return entry
                if entry.generation == generation and not is_closed:
                    return entry
            self._check_open()
            entry = Entry(len(entries) + 1, idea.name, generation, digest, idea.file, idea.python)
            self._execute("INSERT INTO tests VALUES (?, ?, ?)", entry.number, _json(entry), b"")
            self.keep_code(entry.number, idea.code if idea.file else b"")
        return entry

    def keep_code(self, number: int, code: bytes) -> None:
        self._execute("UPDATE tests SET code = ? WHERE number = ?", code, number)

    def update(self, number: int, **changes: Any) -> None:
        """Within a transaction."""
        entry = dataclasses.replace(self.entry(number), **changes)
        self._execute("UPDATE tests SET entry = ? WHERE number = ?", _json(entry), number)

    def conclude(self, number: int, **outcome: Any) -> None:
        """Within a transaction. Where two processes have tested one idea, the first verdict stands."""
        if not self.entry(number).has_verdict:
            self.update(number, **outcome)

    def grant(self, number: int, fdr: float, seeds: int | None) -> levels.Grant:
        """A test that is taken up again has the one that it had, so a crash is no second chance."""
        with self.transaction():
            if (granted := self.entry(number).grant) is not None:
                return levels.Grant(**granted)
            earlier = [entry for entry in self.entries() if entry.grant]
            if len(earlier) == levels.MOST_CONFIRMATIONS:
                raise Refusal(f"a campaign has seeds for {len(earlier):,} confirmations: start another")
            level = levels.level_after(sum(entry.verdict != WINS for entry in earlier), fdr)
            grant = levels.grant(len(earlier), level, seeds)
            self.update(number, grant=dataclasses.asdict(grant))
        return grant

    def accept(self, entry: Entry) -> None:
        """Within a transaction."""
        if entry.accepted:
            return
        self._check_open()
        if entry.verdict != WINS:
            raise Refusal(
                f"{entry.name!r} has the verdict {entry.verdict}, and only one that helps is accepted"
            )
        if entry.generation != len(self.accepted()):
            raise Refusal(f"{entry.name!r} won against an earlier baseline: test it again, on top of today's")
        self.update(entry.number, accepted=True)

    def _check_open(self) -> None:
        if self.fact(CLOSED):
            raise Refusal(
                "the campaign has ended: `confirm` has opened its test split, which must guide no further "
                "choice. Start another, under a new name"
            )

    def runs(self, owner: str) -> list[tuple[Any, list[Any], dict[str, Any]]]:
        """Each with its setting and its job, the oldest first."""
        row = "printf('[%s, %s, %s]', setting, job, result)"
        return self._values(f"SELECT {row} FROM runs WHERE owner = ? ORDER BY rowid", owner)

    def add_run(self, owner: str, setting: Any, job: list[Any], result: dict[str, Any]) -> None:
        self._execute(
            "INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?)", owner, *map(json.dumps, (setting, job, result))
        )

    def _format(self) -> int:
        return self._execute("PRAGMA user_version")[0][0]

    def _values(self, query: str, *parameters: Any) -> list[Any]:
        with self._reported():
            return [json.loads(text) for [text] in self._execute(query, *parameters)]

    def _execute(self, query: str, *parameters: Any) -> list[Any]:
        with self._reported():
            return self._database.execute(query, parameters).fetchall()

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError, OSError) as error:
            raise Refusal(f"cannot use {self.path}: {getattr(error, 'strerror', None) or error}") from None


def _json(entry: Entry) -> str:
    return json.dumps(dataclasses.asdict(entry))
