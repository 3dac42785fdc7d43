"""Late imports of the heavy, optional libraries."""

import importlib
from types import ModuleType

from rowmill.errors import RefusedError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or refuse with the line that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RefusedError(
            f"{purpose} needs {module.partition('.')[0]}, which could not be imported ({error}). "
            f'In the rowmill folder, run: pip install ".[{extra}]"'
        ) from error
