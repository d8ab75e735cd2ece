"""The names and the version of a run's files, for those who write them and those who read them."""

from specdec.store.formats import FileFormat, filling

FORMAT_VERSION = 1  # of all of them but costs.json, which has its own
RUN_FILES = (
    *("config.yaml", "manifest.json", "costs.json", "generations.jsonl", "rounds.parquet"),
    "summary.json",  # the last to be written
)
JOURNAL = "journal.jsonl"  # while it is unfinished
LEARNED = "learned.safetensors"  # while it is unfinished, if a drafter or the gate learns
RECEIPT = "wandb.json"  # once it is logged to wandb
REJECTIONS = "rejections.parquet"  # if any were explained
# Each start of a server writes a manifest, and a file with a line for each sequence.
SERVED, REQUESTS, SERVED_FORMAT = "served.json", "requests.jsonl", FileFormat(1)

_LABELS = filling(accept="match", lossy=False, costs="measured")
MANIFEST = FileFormat(
    FORMAT_VERSION, [_LABELS, filling(weights_expanded=False, kv_bits=None, grammar=None)]
)
SUMMARY = FileFormat(FORMAT_VERSION, [_LABELS])
# Fills in the fields that an older line of generations.jsonl lacks.
migrate_generation = filling(text="", comparable=True, shared_cores=False)
