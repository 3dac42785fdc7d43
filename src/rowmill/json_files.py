"""The JSON files that come with a model."""

import json
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError

MAX_JSON_BYTES = 64 * 2**20


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise RefusedError(f"{path} is over the limit of {MAX_JSON_BYTES // 2**20} MiB.")
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(value, dict):
        raise RefusedError(f"{path} should hold a JSON object. Download it again.")
    return value
