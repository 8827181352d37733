from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.parity import mostly_in_the_sweep

FOLDER = Path(__file__).parent.parent / "notebooks"
SHOWN = {
    "passes": ("def joint", "all_gather", "reduce_scatter", "recomputed"),
    "budget": ("No plan fits", "Fit needs the memory"),
    "shards": ("on the meta device", "reduce_scatter", "split along dimension"),
    "own_pass": ("aten_clamp", "ClipActivationGradients", "direct capture"),
}


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize(
    "path", mostly_in_the_sweep(sorted(FOLDER.glob("*.ipynb")), FOLDER / "passes.ipynb"), ids=lambda path: path.stem
)
def test_a_notebook_runs_and_is_stored_with_its_pictures(path, tmp_path):
    stored, fresh = (
        nbformat.read(path, 4),
        NotebookClient(nbformat.read(path, 4), timeout=250).execute(cwd=str(tmp_path)),
    )
    for outputs in (outputs_of(stored), outputs_of(fresh)):
        shown = "".join(each.get("text") or each.get("data", {}).get("text/html", "") for each in outputs)
        assert [word for word in SHOWN[path.stem] if word not in shown] == []
        assert any("image/svg+xml" in each.get("data", ()) for each in outputs)
