"""Tables and figures that go into a paper as they are."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from support.made_up_runs import write_run

import specdec
from specdec.report import canvas
from specdec.report.figures import CAPTIONS
from specdec.report.latex import latex_table
from specdec.report.markup import Table
from specdec.report.styles import STYLES

ROOT = Path(__file__).parents[2]
# The text's and a column's width in points, from each venue's instructions to authors.
WIDTHS = {"acl": (455.2, 219.1), "icml": (487.8, 234.9), "neurips": (397.5, 397.5)}
TASKS = ("MT-Bench", "Translation", "Summarization", "QA", "math_reasoning", "RAG")
MIX = {"drafter": {"parts": {"second": {"_target_": "drafters.ModelDrafter"}}}}
METHODS = [
    {"drafter": "ngram", "gate": "cost", "width": 3},
    {"drafter": "medusa", "width": 4},
    {"drafter": "eagle3", "width": 3},
    {"drafter": "eagle3", "width": 5},
    {"drafter": "dflash2", "gate": "cost", "width": 6},
    {"drafter": "mtp", "width": 3},
    {"drafter": "mtp", "width": 3, "accept": "typical", "lossy": True},
    {"drafter": "ngram, or small q4, reading 128", "gate": "cost", "width": 7, "config": MIX},
]


def write_study(folder, tasks=TASKS, methods=METHODS, targets=("Qwen3-8B", "Llama-3.1-8B")):
    rng, prompts = np.random.default_rng(0), 4 * len(tasks)
    for target in targets:
        for number, method in enumerate(methods):
            accepted = rng.binomial(method["width"], 0.3 + number / 20, 10 * prompts)
            seconds = np.stack([rng.lognormal(-number / 9, 0.1, prompts), np.full(prompts, 1.5)], 1)
            run = {"model": target, "model_revision": target, "job": target, "categories": tasks}
            run["columns"] = {"accepted": accepted, "emitted": accepted + 1}
            run["fields"] = {"comparable": "accept" not in method}
            write_run(folder / target / str(number), seconds, **run, **method)
    return specdec.load_runs(folder)


def test_the_main_table_worked_by_hand(tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.report.figures.FIGURES", ())
    lossy = {"accept": "typical", "lossy": True, "fields": {"comparable": False}}
    for job, (seconds, run) in enumerate(
        [
            ([(1, 2), (4, 2)], {"drafter": "mtp"}),
            ([(2, 3), (4, 3)], {"drafter": "ngram", "accepted": 2}),
            ([(1, 9), (1, 9)], {"drafter": "medusa", **lossy}),
            ([(1, 3), (1, 3)], {"drafter": "mtp", "model": "n", "model_revision": "s"}),
        ]
    ):
        write_run(tmp_path / str(job), seconds, categories="xy", **run)
    specdec.write_report(tmp_path)
    lines = (tmp_path / "report/main.md").read_text().splitlines()
    assert [" ".join(line.replace("|", " ").split()) for line in lines[4:10]] == [
        "m Plain decoding 1.00 1.00 **1.00** 1.00 **1.00** 1.00",
        "m MTP **2.00** 2.00 0.50 2.00 0.80 2.00",
        "m N-gram 1.50 **3.00** 0.75 **3.00** **1.00** **3.00**",
        "m Medusa (lossy) 9.00 2.00 9.00 2.00 9.00 2.00",
        "n Plain decoding 1.00 1.00 1.00 1.00 1.00 1.00",
        "n MTP **3.00** **2.00** **3.00** **2.00** **3.00** **2.00**",
    ]
    table = pd.read_csv(tmp_path / "report/main.csv")
    assert list(table)[:4] == ["Setting", "Method", "x speed-up", "x τ"]
    latex = (tmp_path / "report/main.tex").read_text()
    assert r"MTP & \textbf{2.00} & 2.00 & 0.50" in latex and r"\textit{n}" in latex


def test_every_arm_is_in_a_figure_or_the_figure_says_why(tmp_path):
    idle = {"drafter": "suffix", "gate": "cost", "width": 0}
    records = write_study(tmp_path, "x", [*METHODS[:4], idle], ["m"])

    def key(figure):
        (legend,) = figure.legends
        return [text.get_text() for text in legend.texts], " ".join(
            legend.get_title().get_text().split()
        )

    entries, remark = key(depths := records.figure("speedup_by_depth"))
    assert entries == ["N-gram", "Medusa", "EAGLE-3", "Closed form"]
    assert "as nothing was drafted: Suffix" in remark
    points = [list(map(round, bars.lines[0].get_xdata())) for bars in depths.axes[0].containers]
    assert points == [[3], [4], [3, 5]]

    entries, remark = key(acceptance := records.figure("acceptance_by_position"))
    assert entries == ["N-gram", "Medusa", "EAGLE-3, fixed 5"]
    assert "Suffix" in remark and "one that is: EAGLE-3, fixed 3" in remark
    panels = {axes.get_title(): len(axes.collections) for axes in acceptance.axes}  # the bands
    assert panels == {"Positions that a gate picked": 1, "Fixed widths": 2}
    with pytest.raises(specdec.SpecdecError, match="Choose from: verify_cost"):
        records.figure("gain_by_load")


def test_the_docs_go_from_a_sweep_to_a_table_and_a_figure_in_ten_lines(tmp_path):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reports.md").read_text(), re.S)[0]
    assert len(code.splitlines()) <= 10
    code = code.replace('"experiments/', f'"{ROOT}/experiments/')
    exec(code.replace('"acceptance.pdf"', repr(str(tmp_path / "figure.pdf"))), names := {})
    wide = names["wide"]
    assert (list(wide.index[:2]), wide.columns[0]) == (["Ours", "Lookup"], "Maths")
    assert wide.loc["Ours", "All"] == pytest.approx(names["records"].runs.speedup.iloc[-1])
    assert set(names["table"]["config.gate.width"]) == {8}
    assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()
    assert names["figure"]._repr_png_().startswith(b"\x89PNG")


def compile_latex(folder, name):
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", name]
    log = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, errors="replace"
    ).stdout
    assert "Output written" in log and "Overfull" not in log and "too large" not in log, log


needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


@pytest.mark.slow
@needs_latex
@pytest.mark.parametrize("style", WIDTHS)
def test_six_tasks_two_targets_and_eight_methods_fit_the_page(tmp_path, style, monkeypatch):
    drawn, save = {}, canvas.save
    monkeypatch.setattr(
        canvas, "save", lambda f, at, name: save(drawn.setdefault(name, f), at, name)
    )
    (report,) = specdec.write_report(write_study(tmp_path), style=style)
    compile_latex(report.folder, "report")
    for file in report.folder.glob("*.tex"):
        assert not re.search(r"resizebox|scalebox|width=\\|\\fontsize\{[0-6]\}", file.read_text())

    text_width, column_width = WIDTHS[style]
    assert set(drawn) == set(CAPTIONS) - {"gain_by_load", "speedup_by_context"}
    for figure in drawn.values():
        assert (
            0
            <= (text_width if figure.axes[1:] else column_width) - 72.27 * figure.get_figwidth()
            < 1
        )
        texts = [text for text in figure.findobj(Text) if text.get_text()]
        assert min(text.get_fontsize() for text in texts) >= 7
        assert "lack of room" not in " ".join(text.get_text() for text in texts)
        figure.draw_without_rendering()
        box = figure.get_tightbbox().padded(-0.01)
        assert figure.bbox_inches.contains(*box.p0) and figure.bbox_inches.contains(*box.p1)

    # In the paper's own float, and in LaTeX's default font, which is wider than the venues'.
    main = (report.folder / "main.tex").read_text()
    assert main.count("Plain decoding") == 2  # so it is not cut into panels
    (report.folder / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\setlength\textwidth{{{text_width}pt}}"
        r"\begin{document}\begin{table}\centering\input{main}\end{table}\end{document}"
    )
    compile_latex(report.folder, "paper")


@pytest.mark.slow
@needs_latex
def test_any_table_fits_the_width_that_it_claims(tmp_path):
    rng, body = np.random.default_rng(0), ""
    letters = list('WMmi 1_%&#{}$\\~^<>|"[*é-')

    def text(longest):
        return "".join(rng.choice(letters, rng.integers(1, longest)))

    for _ in range(40):
        count, step = rng.integers(1, [15, 3]).tolist()
        titles = [text(rng.choice([6, 50])) for _ in range(count)]
        cells = ["11.84 (1.62\N{EN DASH}12.10)", "12.73"][:step] * count
        rows = [[text(90), text(rng.choice([9, 99])), *cells] for _ in range(2)]
        shape = {"spans": titles, "subheads": {"Speed-up": "S", "τ": "τ"}} if step == 2 else {}
        shape |= {"has_sections": step == 2, "bold": {(0, c + 2) for c in range(len(cells))}}
        table = Table("t", "c", ["A", "B", *titles * step], rows, 2, **shape)
        latex = latex_table(table, STYLES["acl"])
        body += rf"\hbox to {WIDTHS['acl']['one column' in latex]}pt{{" + f"{latex}\\hfil}}\n"
    for fonts in ("", ",times"):
        head = rf"\documentclass{{article}}\usepackage{{booktabs{fonts}}}\textheight=200cm"
        (tmp_path / "t.tex").write_text(rf"{head}\begin{{document}}{body}\end{{document}}")
        compile_latex(tmp_path, "t")
