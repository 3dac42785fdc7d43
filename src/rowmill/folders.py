"""Where rowmill keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("ROWMILL_CACHE_DIR"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("rowmill", appauthor=False)
