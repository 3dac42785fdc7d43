"""Rows on their way to a table. Its columns are known only after the last, so they wait on disk."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from rowmill.errors import RowmillError
from rowmill.formats import limits
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import OpenedFile
from rowmill.formats.row import Row, unused_name
from rowmill.formats.values import json_text

KeyPath = tuple[str, ...]


class SpooledTable:
    def __init__(
        self, spool: IO[bytes], origin: OpenedFile, added: Sequence[str], notes: Notes
    ) -> None:
        self.spool, self.origin, self.notes = spool, origin, notes
        self._seen: dict[str, Any] = {}
        # For each added field, the paths to its leaves, and whether each ever had a value.
        self._leaves: dict[str, dict[KeyPath, bool]] = {name: {} for name in added}
        self._whole: set[str] = set()
        self.count = 0
        self.in_order = True  # Whether row N came from line N, as in a whole Parquet input.

    def add(self, row: Row, added: Mapping[str, Any]) -> None:
        if not self._seen.keys() >= row.fields.keys():
            self._seen.update(dict.fromkeys(row.fields))
        for name, value in added.items():
            if name not in self._whole:
                leaves = self._leaves.setdefault(name, {})
                for path, leaf in _flatten((name,), value):
                    leaves[path] = leaves.get(path, False) or leaf is not None
                if len(leaves) > limits.COLUMNS_A_FIELD:
                    self._keep_whole(name)
        stored = row.stored if isinstance(row.stored, dict) else None
        pickle.dump((row.line, row.fields, stored, dict(added)), self.spool)
        self.count += 1
        self.in_order &= row.line == self.count

    def inputs(self) -> dict[str, str]:
        """The input's fields in order, and the heading of each."""
        known = self.origin.headings.items()
        columns = {key: text for key, text in known if text.strip() or key in self._seen}
        return columns | {key: key for key in self._seen if key not in columns}

    def outputs(self) -> list[str]:
        taken, names = set(self.inputs()), []
        for path in self._paths():
            names.append(unused_name(".".join(path), taken))
            taken.add(names[-1])
        if len(taken) > limits.COLUMNS:
            raise RowmillError(
                f"The output would have {len(taken):,} columns, and the limit for a table is "
                f"{limits.COLUMNS:,}. Write .jsonl instead."
            )
        return names

    def rows(self) -> Iterator[tuple[Row, list[Any]]]:
        """Each row, and its values for outputs(). One pass at a time."""
        paths = self._paths()
        self.spool.seek(0)
        for _ in range(self.count):
            line, fields, stored, added = pickle.load(self.spool)
            flat: dict[KeyPath, Any] = {}
            for name, value in added.items():
                if name in self._whole:
                    flat[name,] = None if value is None else json_text(value)
                else:
                    flat.update(_flatten((name,), value))
            yield Row(line, fields, None, stored), [flat.get(path) for path in paths]

    def _keep_whole(self, name: str) -> None:
        self._whole.add(name)
        self._leaves[name] = {}
        self.notes.add(
            f"{name} would take more than {limits.COLUMNS_A_FIELD:,} columns, "
            "so it is one column of JSON."
        )

    def _paths(self) -> list[KeyPath]:
        """A null in place of an object, as on an error row, needs no column of its own."""
        paths = []
        for name, leaves in self._leaves.items():
            parents = {path[:length] for path in leaves for length in range(1, len(path))}
            kept = [path for path, used in leaves.items() if used or path not in parents]
            paths += kept or [(name,)]
        return paths


def branches(path: KeyPath, value: Any) -> Mapping[Any, Any]:
    """Objects become columns at any depth. So does a field that lists objects, as samples does."""
    if len(path) == 1 and isinstance(value, list) and value and isinstance(value[0], dict):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _flatten(path: KeyPath, value: Any) -> list[tuple[KeyPath, Any]]:
    if not (isinstance(value, (dict, list)) and (parts := branches(path, value))):
        return [(path, value)]
    return [leaf for key, item in parts.items() for leaf in _flatten((*path, str(key)), item)]
