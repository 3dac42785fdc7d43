"""A job's finished rows, in a SQLite file that only one run can hold.

Format 1, which every later release must open (`PRAGMA user_version`):

    meta(key, value)      JSON values: "settings" (those not at their defaults), "date" (the chat
                          template's today) and "backend"; and since release 0.1.0, which has
                          neither, "fits" (each question's Fit) and "label_rule". With --proxy:
                          "proxy" (its fits and threshold), "proxy_rows" (how many it answered, once
                          it has read them all) and "proxy_unused" (why it cannot pay)
    answers(row, fields)  a row's index in the input, and its added fields as a JSON object
"""

import datetime
import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from rowmill.errors import RefusedError, RowmillError

VERSION = 1
APPLICATION_ID = 0x526F774D  # "RowM"
COMMIT_SECONDS = 0.25  # the most finished work that a kill or a power cut can lose
_PAGE_CHARACTERS = 1_000_000


def journal_path(output: Path) -> Path:
    """Beside the file itself, so that a link to it meets the same lock."""
    output = output.resolve() if output.is_symlink() else output
    return output.with_name(output.name + ".journal")


class Journal:
    """Opening it takes SQLite's exclusive lock, which the system frees however the run ends.

    `before_commit` raises if the rows may not be this job's any more.
    """

    def __init__(
        self,
        path: Path,
        *,
        restart: bool = False,
        durable: bool = True,
        before_commit: Callable[[], None] | None = None,
    ) -> None:
        self._before_commit = before_commit
        self.path = path
        self._durable = durable
        self._pending: list[tuple[int, str]] = []
        self._committed = time.monotonic()
        try:
            try:
                self._open(restart)
            except sqlite3.DatabaseError as error:
                if not (restart and _is_damage(error)):
                    raise
                path.unlink()
                self._open(restart)
        except (sqlite3.Error, OSError, ValueError) as error:
            raise self._refusal(error) from error

    def _open(self, restart: bool) -> None:
        db = self._db = sqlite3.connect(self.path, timeout=0.5, isolation_level=None)
        try:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'OFF'}")
            db.execute("PRAGMA fullfsync = ON")  # on macOS, which else skips the drive's own cache
            db.execute("BEGIN EXCLUSIVE")
            dropping = restart and self.path.stat().st_size > 0
            if restart or not self._has_progress():
                self._create()
            # The first `setdefault` commits a restart, so one that is refused before drops nothing.
            if not dropping:
                db.execute("COMMIT")
            self.rows: int = db.execute("SELECT count(*) FROM answers").fetchone()[0]
            self._meta = {key: json.loads(v) for key, v in db.execute("SELECT * FROM meta")}
        except BaseException:
            db.close()
            raise
        self.date = datetime.date.fromisoformat(self._meta["date"])

    def _has_progress(self) -> bool:
        def one(query: str) -> Any:
            return self._db.execute(query).fetchone()[0]

        if not one("SELECT count(*) FROM sqlite_master"):
            return False
        if one("PRAGMA application_id") != APPLICATION_ID:
            raise RefusedError(f"{self.path} is not a job's journal. Move it, or use --restart.")
        if (version := one("PRAGMA user_version")) != VERSION:
            raise RefusedError(
                f"{self.path} is a journal of format {version}, from a later release of rowmill. "
                "Resume with that release, or use --restart to drop its progress."
            )
        return bool(one("SELECT EXISTS (SELECT 1 FROM answers)"))

    def _create(self) -> None:
        for statement in (
            "DROP TABLE IF EXISTS meta",
            "DROP TABLE IF EXISTS answers",
            "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
            "CREATE TABLE answers (row INTEGER PRIMARY KEY, fields TEXT NOT NULL)",
            f"PRAGMA application_id = {APPLICATION_ID}",
            f"PRAGMA user_version = {VERSION}",
        ):
            self._db.execute(statement)
        self._set("date", datetime.date.today().isoformat())

    def _refusal(self, error: Exception) -> RowmillError:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_READONLY_DBMOVED")):
            return RefusedError(
                f"Another run is writing the same output: it holds {self.path}. "
                "Wait for it, or choose another output."
            )
        if _is_damage(error):
            return RefusedError(f"{self.path} is damaged ({error}). Use --restart to start afresh.")
        return RefusedError(
            f"The journal {self.path} cannot be written ({error}). "
            "Check that its folder is writable and that the disk has room."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Keeps the file only for a job that stopped with rows worth resuming."""
        try:
            if kind is not None:
                with suppress(RowmillError):  # the error that stopped the job says more
                    self.commit()
        finally:
            if kind is None or not (self.rows or self._db.in_transaction):
                self._remove()
            self._db.close()

    def _remove(self) -> None:
        """SQLite's own rollback file holds answers too, and one that a kill left would stay."""
        try:
            Path(f"{self.path}-journal").unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)  # while we hold the lock
        except OSError:  # Windows removes no open file
            self._db.close()
            with suppress(OSError):
                Path(f"{self.path}-journal").unlink(missing_ok=True)
                self.path.unlink()

    def setdefault(self, key: str, value: object) -> Any:
        """What the job's first run recorded under `key`. For that run, it is `value`."""
        if key not in self._meta:
            with self._guarded():
                self._set(key, value)
                self._db.commit()
            self._meta[key] = json.loads(json.dumps(value))
        return self._meta[key]

    def get(self, key: str) -> Any:
        return self._meta.get(key)

    def _set(self, key: str, value: object) -> None:
        self._db.execute("INSERT INTO meta VALUES (?, ?)", (key, json.dumps(value)))

    def add(self, row: int, fields: str) -> None:
        self._pending.append((row, fields))

    @property
    def due(self) -> bool:
        return bool(self._pending) and time.monotonic() - self._committed >= COMMIT_SECONDS

    def commit(self) -> None:
        rows, self._pending = self._pending, []
        if not rows:
            return
        if self._before_commit is not None:
            self._before_commit()
        rows.sort()
        with self._guarded():
            self._db.execute("BEGIN")
            try:
                self._db.executemany("INSERT INTO answers VALUES (?, ?)", rows)
                self._db.execute("COMMIT")
            except BaseException:
                self._pending = rows
                self._db.rollback()
                raise
        self.rows += len(rows)
        self._committed = time.monotonic()

    def finished(self, start: int, stop: int) -> set[int]:
        with self._guarded():
            query = "SELECT row FROM answers WHERE row >= ? AND row < ?"
            return {row for (row,) in self._db.execute(query, (start, stop))}

    def answers(self, start: int, most: int) -> list[dict[str, Any]]:
        """Committed answers from row `start` on, in order, up to the first that is missing."""
        return self.page(start, most)[0]

    def page(self, start: int, most: int) -> tuple[list[dict[str, Any]], list[str]]:
        """As `answers`, with the JSON of each."""
        query = "SELECT row, fields FROM answers WHERE row >= ? ORDER BY row LIMIT ?"
        texts, size = [], 0
        with self._guarded(), closing(self._db.execute(query, (start, most))) as cursor:
            for expected, (row, fields) in enumerate(cursor, start):
                if row != expected or size > _PAGE_CHARACTERS:
                    break
                texts.append(fields)
                size += len(fields)
            return json.loads(f"[{','.join(texts)}]"), texts

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError) as error:
            if _is_damage(error):
                raise self._refusal(error) from error
            raise RowmillError(
                f"The journal {self.path} cannot be written ({error}). If the disk is full, make "
                "room and run the same command again."
            ) from error


def _is_damage(error: Exception) -> bool:
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or isinstance(error, ValueError)
