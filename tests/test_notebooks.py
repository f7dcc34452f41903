"""Each notebook runs from top to bottom, and ends up where its text says."""

import re
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent.parent / "notebooks"
CHECKS = {
    "1_classify_a_photograph": "assert 'palace' in [labels[str(i)] for i in probabilities.argsort()[-5:]]",
    "2_inside_the_compiler": "assert custom.explain()['fired'][0]['rule'] == 'double_negation'",
    "3_debug_a_quantised_model": """
assert len(np.unique(probe[suspect])) <= 3 and measure_accuracy(broken) < 0.95 <= measure_accuracy(fixed)
assert small.compare(model, images)['output_error'] <= 0.03""",
    "5_convert_edit_and_quantize": f"""
import sys
sys.path.append({str(DIRECTORY.parent / "benchmarks")!r})
from mnn_engine import MnnEngine
in_mnn = MnnEngine(path).run(dict(image=test_images))['scores']
assert np.linalg.norm(in_mnn - int8(test_images)) < 0.03 * np.linalg.norm(in_mnn)
assert path.stat().st_size < 13e6 and (in_mnn.argmax(1) == test_labels).mean() > 0.8""",
    "6_chat_with_a_language_model": "assert 'Paris' in reply and result.reused_token_count > 30",
    "4_fine_tune_save_and_export": "assert accuracy(model) < 0.5 and accuracy(tuned) > 0.7",
}


@pytest.mark.notebooks
@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    assert not re.search(r"/(tmp|home|root|Users|work)/[\w.-]+/", path.read_text()), "expected no local path"
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[path.stem]))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output.evalue for output in outputs if output.output_type == "error"]  # a display that failed
    assert any("mnnjax" in output.get("data", {}).get("text/html", "") for output in outputs)
