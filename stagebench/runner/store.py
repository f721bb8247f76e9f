"""The finished runs of a study, in a SQLite file in its folder. They are stored as JSON, never pickled."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagebench.runner.jobs import Result, StudyJob
from stagebench_kernels.errors import InputError

FILE_NAME = "runs.sqlite"
FORMAT_VERSION = 1

_CREATE = f"""
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE runs (job TEXT PRIMARY KEY, result TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""


class Store:
    """`facts` say what the runs were trained from. An open store locks its folder against other processes.

    The lock is SQLite's own, which the system lifts however the process ends.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        with self._reported():
            self._database = sqlite3.connect(self.path, timeout=0, isolation_level=None)
        try:
            self._lock_and_create()
        except BaseException:
            self.close()
            raise

    def _lock_and_create(self) -> None:
        with self._reported():
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            # A commit then survives the death of the process without waiting for the disk.
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA synchronous = NORMAL")
            self._database.executescript("BEGIN EXCLUSIVE; COMMIT;")
            version = self._database.execute("PRAGMA user_version").fetchone()[0]
            if version == 0:
                self._database.executescript(f"BEGIN; {_CREATE} COMMIT;")
            elif version != FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format {version}, and this stagebench reads format {FORMAT_VERSION}: "
                    f"use the version that wrote it, or another --out"
                )

    def facts(self) -> dict[str, Any]:
        with self._reported():
            return {name: json.loads(value) for name, value in self._database.execute("SELECT * FROM facts")}

    def results(self) -> dict[str, Result]:
        with self._reported():
            return {job: Result.from_json(text) for job, text in self._database.execute("SELECT * FROM runs")}

    def start_over(self, facts: dict[str, Any]) -> None:
        with self._reported(), self._database:
            self._database.execute("BEGIN")
            self._database.execute("DELETE FROM runs")
            self._database.execute("DELETE FROM facts")
            for name, value in facts.items():
                self.add_fact(name, value)

    def add_fact(self, name: str, value: Any) -> None:
        with self._reported():
            self._database.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def save(self, job: StudyJob, result: Result) -> None:
        with self._reported():
            self._database.execute("INSERT OR REPLACE INTO runs VALUES (?, ?)", (job.key, result.to_json()))

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError, TypeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise InputError(
                    f"another stagebench run is using {self.path}: wait for it, or choose another --out"
                ) from None
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise InputError(
                    f"cannot write to {self.path} ({error}). The runs saved so far are safe: "
                    f"make room on the disk, then add --resume"
                ) from None
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
                raise InputError(f"cannot write to {self.path} ({error}): choose another --out") from None
            raise InputError(f"{self.path} is damaged ({error}): delete it to start afresh") from None
