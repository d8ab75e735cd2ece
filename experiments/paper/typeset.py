"""Has pandoc make the page and the LaTeX from the manuscript, and pdflatex the PDF."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from specdec.errors import SpecdecError

HERE = Path(__file__).parent
PROGRAMS = ("pandoc", "pdflatex", "bibtex")
PACKAGES = "pandoc texlive-latex-recommended texlive-fonts-recommended"


def check_programs() -> None:
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        raise SpecdecError(f"The paper needs {', '.join(missing)}. On Debian, install {PACKAGES}.")


def to_page(text: str) -> str:
    options = "--shift-heading-level-by=1", "--citeproc", f"--bibliography={HERE}/references.bib"
    return _pandoc(text, "gfm-raw_html", "template.md", *options)


def to_pdf(text: str, built: Path) -> bytes:
    """The same text and files give the same bytes. Anything that overflows is refused."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(built, Path(scratch, "paper"))
        shutil.copy(HERE / "references.bib", folder)
        latex = _pandoc(text, "latex", "template.tex", "--natbib")
        (folder / "paper.tex").write_text(latex, encoding="utf-8")
        pdflatex = "pdflatex", "-interaction=nonstopmode", "-halt-on-error"
        for command in (pdflatex, ("bibtex",), pdflatex, pdflatex):
            log = _run(*command, "paper", folder=folder)
        for line in log.splitlines():
            if line.startswith("Overfull") or "too large" in line or "undefined" in line:
                raise SpecdecError(f"pdflatex could not set the paper: {line}")
        return (folder / "paper.pdf").read_bytes()


def _pandoc(text: str, form: str, template: str, *options: str) -> str:
    options += f"--to={form}", f"--template={HERE / template}", "--wrap=preserve"
    return _run("pandoc", "--from=markdown", *options, text=text)


def _run(*command: str, folder: Path | None = None, text: str = "") -> str:
    variables = os.environ | {"SOURCE_DATE_EPOCH": "0", "max_print_line": "1000"}
    done = subprocess.run(
        command, input=text.encode(), cwd=folder, env=variables, capture_output=True
    )
    if done.returncode:
        ending = (done.stdout + done.stderr).decode(errors="replace").splitlines()[-12:]
        raise SpecdecError("\n".join([f"{command[0]} failed:", *ending]))
    return done.stdout.decode(errors="replace")
