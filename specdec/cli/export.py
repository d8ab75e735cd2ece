"""`specdec export`: writes a drafter in a layout that another engine reads."""

from specdec.cli import build
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.learned.drafter import LearnedDrafter, no_layout
from specdec.learned.export import export_drafter

READS = ("target", "drafter", "export")


def main(config: Config, job: Job) -> None:
    if config.export.format != "speculators":
        raise SpecdecError(f"Unknown export.format {config.export.format!r}. Choose speculators.")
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
