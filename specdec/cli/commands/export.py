"""`specdec export`: writes a drafter or a target in a layout that another engine reads."""

import shlex

from specdec.cli import build
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.learned.drafter import LearnedDrafter, no_layout
from specdec.learned.export import export_drafter
from specdec.target.graphs import RUNTIMES
from specdec.target.graphs.export import export_graph

READS = ("target", "drafter", "export")


def main(config: Config, job: Job) -> None:
    if (kind := config.export.format) == "speculators":
        _export_drafter(config, job)
    elif kind in RUNTIMES:
        export_graph(config.target.path, kind, job.folder, config.target.adapter)
        print(f"\nWrote {config.target.path} for {kind}, in float32.")
        print(f"Use it with target.path={shlex.quote(str(job.folder))}")
    else:
        known = ", ".join(["speculators", *RUNTIMES])
        raise SpecdecError(f"Unknown export.format {kind!r}. Choose: {known}.")


def _export_drafter(config: Config, job: Job) -> None:
    drafter = build.build_drafter(config.drafter)
    if not isinstance(drafter, LearnedDrafter) or type(drafter).export is LearnedDrafter.export:
        raise no_layout(drafter)
    target = build.build_target(config)
    own = export_drafter(drafter, target, job.folder).config
    print(f"\nWrote {drafter.name} to {job.folder}, with {target.name} as its verifier.")
    if drafter.top_choices or (
        drafter.model.head.ids is not None and own["draft_vocab_size"] == target.vocab_size
    ):
        print(
            f"There it scores a fixed {own['draft_vocab_size']:,} tokens, unlike here. To measure "
            "that, give the folder to `specdec run` as drafter.path."
        )
