"""The committed experiments and notebooks, with no download."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from experiments.paper.build import build

ROOT = Path(__file__).parents[1]
EXPERIMENTS = ROOT / "experiments"


def texts(folder):
    files = [file for file in folder.iterdir() if file.suffix not in (".png", ".pdf")]
    return {file.name: file.read_bytes() for file in [*files, folder.parent / "paper.md"]}


def test_every_table_is_rebuilt_byte_for_byte(tmp_path):
    build(tmp_path / "built", draws=False)
    assert texts(tmp_path / "built") == texts(EXPERIMENTS / "built")


def test_the_records_are_small_and_name_no_local_path():
    files = [file for file in (EXPERIMENTS / "records").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 10e6
    for file in [*files, *ROOT.glob("notebooks/*.ipynb")]:
        assert not re.search(rb"/(home|Users|root|tmp|work)/", file.read_bytes()), file


@pytest.mark.parametrize("name", sorted(file.name for file in ROOT.glob("notebooks/*.ipynb")))
@pytest.mark.slow
def test_a_notebook_runs(name, llama, tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(llama))
    shutil.copytree(EXPERIMENTS / "records", tmp_path / "experiments/records")
    (tmp_path / "notebooks").mkdir()
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path / "notebooks")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {"text/html", "image/png"} <= {kind for o in outputs for kind in o.get("data", {})}
