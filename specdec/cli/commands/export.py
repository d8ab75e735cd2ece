"""`specdec export`: writes a drafter or a target in a layout that another engine reads."""

import shlex

from specdec.cli import build
from specdec.cli.hints import option_word
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.learned.drafter import LearnedDrafter, no_layout
from specdec.learned.export import export_drafter
from specdec.options.schema import Config
from specdec.runs.inputs import loaded, model_source
from specdec.speculation import traits_of
from specdec.target.fixed_rows import check_rows
from specdec.target.graphs import RUNTIMES, Asked
from specdec.target.graphs.export import export_graph


def main(config: Config, job: Job) -> None:
    if (kind := config.export.format) == "speculators":
        _export_drafter(config, job)
    elif kind in RUNTIMES:
        target = config.target
        asked = Asked(target.weights, check_rows(target.rows), config.export.context)
        written = export_graph(model_source(target), kind, job.folder, target.adapter, asked)
        print(f"\nWrote {target.path} for {kind}, {written}.")
        print(f"Use it with {shlex.quote(option_word('target.path', str(job.folder)))}")
    else:
        known = ", ".join(["speculators", *RUNTIMES])
        raise SpecdecError(f"Unknown export.format {kind!r}. Choose: {known}.")


def _export_drafter(config: Config, job: Job) -> None:
    drafter = build.build_drafter(config.drafter)
    if not isinstance(drafter, LearnedDrafter) or not traits_of(drafter).exports:
        raise no_layout(drafter)
    target = loaded(build.lazy_target(config))
    verifier = config.export.verifier
    scored = export_drafter(drafter, target, job.folder, verifier).config["draft_vocab_size"]
    print(
        f"\nWrote {drafter.name} to {job.folder}, with {verifier or target.name} as its verifier."
    )
    if drafter.top_choices or (drafter.model.head.ids is not None and scored == target.vocab_size):
        print(
            f"There it scores a fixed {scored:,} tokens, unlike here. To measure "
            "that, give the folder to `specdec run` as drafter.path."
        )
