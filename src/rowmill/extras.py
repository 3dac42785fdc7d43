"""Late imports of the heavy, optional libraries, and the commands that install what is missing.

No command names rowmill itself on an index, or needs the folder of its source.
"""

import importlib
import json
from types import ModuleType

from rowmill.errors import RefusedError

EXTRAS = {  # as in pyproject.toml
    "torch": ["torch>=2.11", "transformers>=5", "peft>=0.18"],
    "ray": ["ray[data]>=2.40"],
    "parquet": ["pyarrow>=15"],
    "plot": ["matplotlib>=3.8"],
}


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or refuse with the line that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RefusedError(
            f"{purpose} needs {module.partition('.')[0]}, which could not be imported ({error}). "
            f"Run: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    return "pip install " + " ".join(f'"{package}"' for package in EXTRAS[extra])


def rebuild_command() -> str:
    """Takes the source from where pip recorded that it came (PEP 610)."""
    from importlib.metadata import distributions

    records = (found.read_text("direct_url.json") for found in distributions(name="rowmill"))
    origin = json.loads(next(records, None) or "{}")
    source = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    if not source or source.endswith(".whl"):
        source = "FOLDER_OF_ROWMILLS_SOURCE"
    return f'pip install --force-reinstall --no-deps --no-cache-dir "{source}"'
