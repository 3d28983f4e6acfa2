"""Runs examples/ablation.ipynb in a real kernel, at a tiny size."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "examples" / "ablation.ipynb"
TINY = """DATASETS = ["hopper-medium:2k", "hopper-medium-replay:2k"]
SIZE = {"seeds": 2, "steps": 25, "eval_episodes": 1}"""


def test_the_notebook_is_short_and_gives_a_figure_and_a_table(tmp_path, monkeypatch):
    notebook = nbformat.read(NOTEBOOK, 4)
    size, *cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert sum(len(cell.source.splitlines()) for cell in (size, *cells)) < 60
    size.source = TINY
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    frame, figure, table = (cell.outputs[-1] for cell in cells[-3:])
    assert "shape: (6, 4)" in frame.data["text/plain"] and "null" not in frame.data["text/plain"]
    assert "<svg" in figure.data["image/svg+xml"]
    assert "picky & no Q & not picky" in table.text and table.text.count(r"$\pm$") == 6
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")
