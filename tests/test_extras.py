"""Commands in messages work wherever the user is."""

import json
import tomllib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from rowmill.errors import RefusedError
from rowmill.extras import EXTRAS, rebuild_command, require


def test_a_missing_extra_is_installed_by_the_names_of_its_packages():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"] == EXTRAS | {
        "dev": project["optional-dependencies"]["dev"]
    }
    with pytest.raises(RefusedError, match=r'Run: pip install "pyarrow>=15"$'):
        require("no_such_module", extra="parquet", purpose="Reading")


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///C:/my%20code/rowmill", "dir_info": {}}, "file:///C:/my%20code/rowmill"),
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "12"}}, "git+file:///a@12"),
        ({"url": "file:///a/rowmill-py3-none-any.whl"}, "FOLDER_OF_ROWMILLS_SOURCE"),
        (None, "FOLDER_OF_ROWMILLS_SOURCE"),
    ],
)
def test_the_kernels_are_rebuilt_from_where_the_install_came(monkeypatch, origin, source):
    found = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(metadata, "distributions", lambda name: [found])
    assert rebuild_command().endswith(f' "{source}"')
