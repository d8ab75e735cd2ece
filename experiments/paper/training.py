"""What the contest's drafters cost to train, and how they gained, from each one's training.json."""

from pathlib import Path
from typing import Any

from experiments.paper.sources import STYLE, Plot, Report, SetTable, set_table
from specdec.analysis.names import SPELLINGS
from specdec.report import canvas
from specdec.report.markup import Table
from specdec.training.folder import FORMAT

ADVICE = "Measure the contest again."


def folder_of(contest: Path) -> Path:
    return contest.with_name(f"{contest.name}-training")


class Trainings:
    def __init__(self, contest: Report) -> None:
        self._folder = folder_of(contest.path)
        files = self._folder.glob("*.json")
        found = {SPELLINGS[f.stem]: FORMAT.read(f, ADVICE) for f in files}
        self._records: dict[str, Any] = {
            name: found[name] for name in sorted(found, key=lambda n: (-_last_score(found[n]), n))
        }
        # The contest is fair only if these are the same for all.
        (self.tokens,) = {record["data"]["answer_tokens"] for record in found.values()}
        (self.held_out,) = {record["data"]["held_out_prompts"] for record in found.values()}

    def table(self) -> SetTable:
        header = ["Drafter", "Parameters", "Minutes", "Tokens/round"]
        rows = []
        for name, record in self._records.items():
            size, minutes = record["parameters"] / 1e6, record["seconds"] / 60
            rows.append([name, f"{size:.1f}M", f"{minutes:.1f}", f"{_last_score(record):.2f}"])
        caption = (
            "Each drafter's trained parameters, its minutes on one core of a busy machine, "
            f"and its tokens a round on {self.held_out} held-out prompts."
        )
        return set_table(Table(self._folder.name, caption, header, rows))

    def figure(self) -> Plot:
        with canvas.styled(STYLE):
            figure = canvas.Canvas(STYLE)
            axes = figure.add_panel("Answer tokens trained on, in thousands", "Tokens a round")
            lines = {}
            for number, (name, record) in enumerate(self._records.items()):
                evaluations, thousands = record["evaluations"], self.tokens / 1000
                seen = [thousands * point["step"] / record["steps"] for point in evaluations]
                scores = [point["tokens_per_round"] for point in evaluations]
                (lines[name],) = axes.plot(seen, scores, **canvas.look(number))
            axes.set(xlim=(0, None), ylim=(1, None))
            figure.add_key(lines)
        caption = "Held-out tokens a round at a width of 4, along one run of each drafter."
        return Plot(self._folder.name, caption, figure)


def _last_score(record: dict[str, Any]) -> float:
    return record["evaluations"][-1]["tokens_per_round"]
