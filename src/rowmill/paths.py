"""The paths that a user types."""

import os
from pathlib import Path


def expanded(name: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder. As in a shell, a ~name that is no user's stays as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)


def target_of(output: str | os.PathLike[str] | None) -> Path | None:
    """The file that an output names. None is standard output."""
    return None if output is None or os.fspath(output) == "-" else expanded(output)
