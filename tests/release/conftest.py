import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.frozen_model import write_frozen_adapter, write_frozen_model

from rowmill.cli.main import main


@pytest.fixture(scope="session")
def release_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "files"
    shutil.copytree(Path(__file__).parent / "journals", folder)
    write_frozen_model(folder / "model")
    write_frozen_adapter(folder / "adapter")
    return folder


@pytest.fixture(scope="session")
def frozen_model(release_files):
    return str(release_files / "model")


@pytest.fixture
def folder(release_files, tmp_path, monkeypatch):
    """The working directory: the inputs of `journals/`, with `model` and `adapter`."""
    copy = shutil.copytree(release_files, tmp_path / "work")
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs the console script in this process."""
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "500")

    def run(*words):
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
