from pathlib import Path

import nbformat
from nbclient import NotebookClient
from support.jobs import read_rows

NOTEBOOK = Path(__file__).resolve().parents[1] / "notebooks" / "label_reviews.ipynb"


def test_the_notebook_runs_both_jobs_and_plots(tmp_path, monkeypatch, tiny_model):
    monkeypatch.setenv("ROWMILL_NOTEBOOK_MODEL", str(tiny_model))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    for name in ("mock", "model"):
        assert len(read_rows(tmp_path / f"results_{name}.jsonl")) == 48
    assert any("image/png" in output.get("data", {}) for output in notebook.cells[-1].outputs)
