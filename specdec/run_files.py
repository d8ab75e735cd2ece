"""The names and the version of a run's files, for those who write them and those who read them."""

FORMAT_VERSION = 1  # of all of them but costs.json, which has its own
RUN_FILES = (
    *("config.yaml", "manifest.json", "costs.json", "generations.jsonl", "rounds.parquet"),
    "summary.json",  # the last to be written
)
JOURNAL = "journal.jsonl"  # while it is unfinished
RECEIPT = "wandb.json"  # once it is logged
