"""The finished runs of a study, in a SQLite file in its folder. They are stored as JSON, never pickled."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import json
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stagebench_kernels.errors import InputError

FILE_NAME = "runs.sqlite"
FORMAT_VERSION = (
    3  # format 1 has the same two tables, without the checksums; see upgrades.py for their values
)
FACTS, RUNS = "facts", "runs"
_COLUMNS = {FACTS: "name TEXT PRIMARY KEY, value TEXT", RUNS: "job TEXT PRIMARY KEY, result TEXT"}


class Store:
    """Two tables of JSON values by key: the runs, and the facts that say what they were trained from.

    An open store locks its folder against other processes. The lock is SQLite's own, which the system lifts
    however the process ends.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        _check_usable(self.path)
        with self._reported(), contextlib.ExitStack() as on_failure:
            self._database = sqlite3.connect(self.path, timeout=0, isolation_level=None)
            on_failure.callback(self.close)
            self._database.text_factory = bytes  # damage need not leave valid text
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            # A commit then survives the death of the process without waiting for the disk.
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA synchronous = NORMAL")
            self._database.executescript("BEGIN EXCLUSIVE; COMMIT;")
            [[self.format]] = self._database.execute("PRAGMA user_version")
            if self.format not in range(FORMAT_VERSION + 1):
                raise InputError(
                    f"{self.path} has format {self.format}, and this stagebench reads up to format "
                    f"{FORMAT_VERSION}: use the version that wrote it, or another --out"
                )
            on_failure.pop_all()

    def count(self) -> int:
        """The number of runs, damaged ones included."""
        with self._reported():
            if not self._database.execute("SELECT * FROM sqlite_master").fetchall():
                return 0
            return self._database.execute(f"SELECT count(*) FROM {RUNS}").fetchone()[0]

    def read(self, table: str) -> dict[str, Any]:
        """Leaves out a run that fails its checksum, since it can be trained again. A fact cannot."""
        with self._reported():
            rows = self._database.execute(f"SELECT * FROM {table}").fetchall()
            whole = [row[:2] for row in rows if self.format == 1 or row[2:] == (_checksum(*row[:2]),)]
            if table == FACTS and len(whole) < len(rows):
                raise ValueError("its record of the study fails the checksum")
            return {key.decode(): json.loads(value) for key, value in whole}

    def write(self, facts: Mapping[str, Any], runs: Mapping[str, Any], afresh: bool = False) -> None:
        """All or nothing. With `afresh`, they replace all that the file held."""
        with self._reported(), self._database as database:
            database.execute("BEGIN")
            for table, entries in ((FACTS, facts), (RUNS, runs)):
                if afresh:
                    database.execute(f"DROP TABLE IF EXISTS {table}")
                    database.execute(f"CREATE TABLE {table} ({_COLUMNS[table]}, checksum TEXT)")
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                for key, value in entries.items():
                    text = json.dumps(value)
                    row = key, text, _checksum(key.encode(), text.encode()).decode()
                    database.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", row)
        self.format = FORMAT_VERSION

    def set_aside(self) -> Path:
        """Copies the file, with what its write-ahead log holds. Returns the `--out` that has the copy."""
        folder = self.path.parent
        outs = (folder / "set-aside" / str(number) for number in itertools.count(1))
        out = next(out for out in outs if not os.path.lexists(out))
        with writing(out):
            (out / folder.name).mkdir(parents=True)
        with self._reported(), contextlib.closing(sqlite3.connect(out / folder.name / FILE_NAME)) as copy:
            self._database.backup(copy)
        return out

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (sqlite3.Error, ValueError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise InputError(
                    f"another stagebench run is using {self.path}: wait for it, or choose another --out"
                ) from None
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                _check_usable(self.path)
                raise InputError(
                    f"cannot write to {self.path} ({error}), as on a full disk. The runs saved so far are "
                    f"safe: make room, then add --resume"
                ) from None
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
                raise InputError(f"cannot write to {self.path} ({error}): choose another --out") from None
            raise InputError(f"{self.path} is damaged ({error}): move it away to start afresh") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror or error}") from None


def _check_usable(path: Path) -> None:
    """SQLite reports a missing right or a missing lock service as a full disk, or as another's lock."""
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent) as trial:
            try:
                fcntl.lockf(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                raise InputError(
                    f"the file system of {path.parent} cannot lock files ({error.strerror}), and the saved "
                    f"runs need a lock: choose an --out on a local disk"
                ) from None
    # Opening the file to find out would lift this process's lock on it.
    for file in path.parent.glob(f"{FILE_NAME}*"):
        if not os.access(file, os.W_OK, effective_ids=True) and file.exists():
            raise InputError(f"cannot write to {file}: {os.strerror(errno.EACCES)}")


def _checksum(key: Any, value: Any) -> bytes:
    return hashlib.sha256(repr((key, value)).encode()).hexdigest().encode()
