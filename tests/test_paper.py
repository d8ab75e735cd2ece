"""The committed experiments and notebooks, with no download."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import nbformat
import pytest
import yaml
from nbclient import NotebookClient
from support.made_up_runs import write_run
from support.tiny import write_checkpoint

import specdec
from experiments.paper import build, measure, prompts, typeset
from experiments.paper.manuscript import Manuscript
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.prompts.reading import as_conversations, select_prompts
from specdec.store.files import read_lines, write_text

ROOT = Path(__file__).parents[1]
EXPERIMENTS = ROOT / "experiments"
needs_programs = pytest.mark.skipif(
    not all(map(shutil.which, typeset.PROGRAMS)), reason="needs pandoc and pdflatex"
)


@pytest.fixture(scope="module")
def manuscript():
    return build.read_manuscript(EXPERIMENTS / "records")


def test_every_table_is_rebuilt_byte_for_byte(manuscript):
    committed = {file.stem: file.read_text("utf-8") for file in EXPERIMENTS.glob("built/*.tex")}
    assert {table.name: latex for table, latex in manuscript.tables} == committed


def test_whatever_the_paper_lacks_is_an_experiment(manuscript):
    assert manuscript.absent <= set(measure.RUNS)


def test_a_passage_comes_in_with_its_record(tmp_path):
    template = (
        '# One\n{{ table(record("a").table("main")) }} {{ record("b").best.speedup }}\n'
        "<!-- -->\nAlways.\n"
        '# Two\n{{ table(record("a").table("overview")) }}\n'
    )

    def prose():
        text = Manuscript(template, tmp_path).text
        return re.sub(r"```.*?```", "", text, flags=re.S).split()

    write_run(tmp_path / "a", [(1, 2)])
    assert prose() == ["Always.", "#", "Two", "Table", "1"]
    write_run(tmp_path / "b", [(2, 3)])
    assert " ".join(prose()) == "# One Table 1 1.50\N{MULTIPLICATION SIGN} Always. # Two Table 2"


@pytest.mark.slow
@needs_programs
def test_the_paper_is_the_same_each_time_and_shows_the_reports_own_files(manuscript, tmp_path):
    def words(folder):
        """Each release of pandoc has its own way with spaces and references."""
        page = (folder / "paper.md").read_text("utf-8")
        return re.findall(r"\w+", re.sub(r"## References.*?(?=## )", "", page, flags=re.S))

    build.write_paper(manuscript, tmp_path)
    assert words(tmp_path) == words(EXPERIMENTS)
    pdf = (tmp_path / "paper.pdf").read_bytes()
    assert typeset.to_pdf(manuscript.text, tmp_path / "built") == pdf
    assert len(pdf) < 600e3

    specdec.write_report(EXPERIMENTS / "records/headline", tmp_path / "own", seen="Maths")
    for name in ("main.tex", "verify_cost.pdf"):
        own, shown = tmp_path / "own" / name, tmp_path / f"built/headline-{name}"
        assert own.read_bytes() == shown.read_bytes()


@pytest.mark.slow
@needs_programs
def test_what_overflows_its_column_is_refused(tmp_path):
    with pytest.raises(specdec.SpecdecError, match="Overfull"):
        typeset.to_pdf(r"[@xia2024] \rule{9cm}{1pt} \bibliography{references}", tmp_path)


def test_a_missing_program_gets_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["build"])
    with pytest.raises(SystemExit, match=r"^The paper needs pandoc, pdflatex, bibtex\. [^\n]*$"):
        build.main()


def test_the_sample_has_twenty_prompts_of_each_task():
    """Spec-Bench has ten in each of MT-Bench's categories, and 80 in each other."""
    tasks = yaml.safe_load((ROOT / "configs/data/spec-bench.yaml").read_bytes())["tasks"]
    task_of = {category: task for task, categories in tasks.items() for category in categories}
    categories = [c for own in tasks.values() for c in own for _ in range(80 // len(own))]
    rows = [{"prompt": f"{number}?", "category": c} for number, c in enumerate(categories)]
    options = dict(word.removeprefix("data.").split("=") for word in measure.SAMPLE)
    sample = select_prompts(
        as_conversations(rows, {}), (), int(options["limit"]), int(options["seed"])
    )
    assert Counter(task_of[prompt.category] for prompt in sample) == dict.fromkeys(tasks, 20)


def test_each_passage_is_asked_about_at_each_length(tmp_path):
    texts = [f"Summarize: {letter * 900}" for letter in "abcdefghijkl"]
    rows = (json.dumps({"turns": [text], "category": "summarization"}) for text in texts)
    write_text(tmp_path / "questions.jsonl", "\n".join(rows))
    target = specdec.load_target(write_checkpoint(tmp_path / "model", max_position_embeddings=8192))
    tokenizer = find_checkpoint(tmp_path / "model").open_tokenizer()
    prompts.write_context_prompts(tmp_path / "questions.jsonl", tokenizer, tmp_path / "out.jsonl")
    written = [row["prompt"] for row in read_lines(tmp_path / "out.jsonl")]
    found = [(prompt[-1], len(target.encode(prompt))) for prompt in written]
    assert found == [(text[-1], length) for text in texts for length in prompts.LENGTHS]


def test_the_records_are_small_and_name_no_local_path():
    files = [file for file in (EXPERIMENTS / "records").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 15e6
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
