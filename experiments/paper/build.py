"""Builds the paper from experiments/records, as a PDF and as a page. It needs no model."""

import argparse
import shutil
import sys
from pathlib import Path

from experiments.paper import typeset
from experiments.paper.manuscript import BUILT, Manuscript
from specdec.errors import SpecdecError
from specdec.report import canvas
from specdec.store.files import write_bytes, write_text

EXPERIMENTS = Path(__file__).parents[1]


def read_manuscript(records: Path) -> Manuscript:
    return Manuscript(Path(__file__).with_name("text.md").read_text(encoding="utf-8"), records)


def write_paper(manuscript: Manuscript, folder: Path) -> None:
    """Writes paper.md, paper.pdf, and the folder of what they show."""
    shutil.rmtree(built := folder / BUILT, ignore_errors=True)
    for table, latex in manuscript.tables:
        write_text(built / f"{table.name}.tex", latex)
    for plot in manuscript.plots:
        canvas.save(plot.figure, built, plot.name)
    write_text(folder / "paper.md", typeset.to_page(manuscript.text))
    write_bytes(folder / "paper.pdf", typeset.to_pdf(manuscript.text, built))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        typeset.check_programs()
        manuscript = read_manuscript(EXPERIMENTS / "records")
        write_paper(manuscript, EXPERIMENTS)
    except SpecdecError as error:
        sys.exit(str(error))
    print("Wrote experiments/paper.pdf and experiments/paper.md.")
    if manuscript.absent:
        print(f"Left out, as they have no record: {', '.join(sorted(manuscript.absent))}.")


if __name__ == "__main__":
    main()
