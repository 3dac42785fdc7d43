"""Answers by their keys, in a SQLite file that several jobs may use at once.

Format 1, which every later release must open (`PRAGMA user_version`):

    answers(key, value, checksum)  16 bytes from `keys.py`; JSON text; the XXH32 of the two
"""

import sqlite3
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Self

from xxhash import xxh32_intdigest

from rowmill.errors import RefusedError, RowmillError

VERSION = 1
APPLICATION_ID = 0x526F7752  # "RowR"
WAIT_SECONDS = 60.0  # for another job's lock
_HEADER = struct.Struct(">16s44xI4xI")  # SQLite's: its name, user_version and application_id
_KEYS_A_QUERY = 900  # older builds of SQLite take 999 values
_COLUMNS = "key BLOB NOT NULL UNIQUE, value TEXT NOT NULL, checksum INTEGER NOT NULL"


class Store:
    """Without a path it is a temporary file, which SQLite removes however the job ends.

    It keeps SQLite's rollback journal, so that at rest it is one file, also on a network drive.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._pending: dict[bytes, str] = {}
        with self._guarded(RefusedError):
            if path is not None:
                self._check_header(path)
            name = "" if path is None else path.absolute()
            self._db = sqlite3.connect(name, timeout=WAIT_SECONDS, isolation_level=None)
            self._db.text_factory = bytes
            try:
                self._open()
            except BaseException:
                self._db.close()
                raise

    def _check_header(self, path: Path) -> None:
        """Read as bytes, since SQLite may write to a database that it only opens."""
        if path.is_dir():
            raise RefusedError(f"--reuse {path} is a folder. Name a file, such as answers.db.")
        if not path.parent.is_dir():
            raise RefusedError(f"There is no folder {path.parent} for --reuse. Create it first.")
        if not path.exists() or not path.stat().st_size:
            return
        with path.open("rb") as file:
            name, version, application = _HEADER.unpack_from(file.read(100).ljust(100))
        if name != b"SQLite format 3\0" or application != APPLICATION_ID:
            raise RefusedError(
                f"{path} is not a file that --reuse made, or it is damaged. It is left as it is. "
                "Name a new file, such as answers.db, and the job will make it."
            )
        if version != VERSION:
            raise RefusedError(
                f"{path} holds answers in format {version}, from a later release of rowmill. It is "
                "left as it is. Use that release, or give --reuse another file."
            )

    def _open(self) -> None:
        db = self._db
        if db.execute("PRAGMA quick_check(1)").fetchall() != [(b"ok",)]:
            raise self._damage("SQLite's check of it fails")
        db.execute("PRAGMA fullfsync = ON")  # as for a journal
        db.execute("BEGIN IMMEDIATE")
        is_new = not db.execute("PRAGMA user_version").fetchone()[0]
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")  # which shows that we can write
        db.execute(f"PRAGMA user_version = {VERSION}")
        if is_new:
            db.execute(f"CREATE TABLE answers ({_COLUMNS})")
        db.execute("SELECT key, value, checksum FROM answers LIMIT 0")
        db.execute("COMMIT" if is_new else "ROLLBACK")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            with suppress(*[RowmillError] if kind else []):  # the job's own error says more
                self.commit()
        finally:
            self._db.close()

    def get(self, keys: Collection[bytes]) -> dict[bytes, str]:
        """The values of those that it has."""
        found = {key: self._pending[key] for key in keys if key in self._pending}
        others = (key for key in keys if key not in self._pending)
        with self._guarded():
            while some := tuple(islice(others, _KEYS_A_QUERY)):
                query = f"SELECT * FROM answers WHERE key IN ({','.join('?' * len(some))})"
                for key, value, checksum in self._db.execute(query, some).fetchall():
                    if type(value) is not bytes or xxh32_intdigest(key + value) != checksum:
                        raise self._damage("an answer does not match its checksum")
                    found[key] = value.decode()
        return found

    def put(self, key: bytes, value: str) -> None:
        self._pending[key] = value

    def commit(self) -> None:
        """Where another job has stored the same key meanwhile, its value stays."""
        if not self._pending:
            return
        rows = ((k, v, xxh32_intdigest(k + v.encode())) for k, v in sorted(self._pending.items()))
        with self._guarded(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", rows)
        self._pending = {}

    def _damage(self, sign: object) -> RefusedError:
        self._pending = {}  # so that nothing more is written to it
        return RefusedError(
            f"{self.path} is damaged ({sign}). It is left as it is. Give --reuse another file, or "
            "delete this one."
        )

    @contextmanager
    def _guarded(self, kind: type[RowmillError] = RowmillError) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            name = getattr(error, "sqlite_errorname", "")
            if isinstance(error, UnicodeDecodeError) or name.startswith(
                ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
            ):
                raise self._damage(error) from error
            if name.startswith("SQLITE_BUSY"):
                raise kind(
                    f"Another program has kept {self.path} locked for {WAIT_SECONDS:g} s. Close "
                    "it, and run the same command again."
                ) from error
            what = f"--reuse {self.path}" if self.path else "A file in the temporary folder"
            raise kind(
                f"{what} cannot be written ({error}). Check that it and its folder are writable "
                "and that the disk has room, and run the same command again."
            ) from error
