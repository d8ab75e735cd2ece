"""The kinds of job that write to a folder, the names of their files, and a run's formats."""

from dataclasses import dataclass

from specdec.store.formats import FileFormat, filling

CONFIG = "config.yaml"
COSTS = "costs.json"
INPUTS = "inputs.json"
MANIFEST = "manifest.json"
GENERATIONS = "generations.jsonl"
PROMPTS = "prompt_texts.jsonl"  # users' own files are often called prompts.jsonl
TOKENS = "tokens.parquet"  # with record_tokens=true
ROUNDS = "rounds.parquet"
REJECTIONS = "rejections.parquet"  # if any were explained
SUMMARY = "summary.json"
JOURNAL = "journal.jsonl"
LEARNED = "learned.safetensors"  # if a drafter or the gate learns
RECEIPT = "wandb.json"  # once the job is logged to wandb
TRACE_INDEX = "trace.json"
TRACE_DRAFTS = "trace.parquet"
SERVED = "served.json"  # the manifest of one start of a server
REQUESTS = "requests.jsonl"  # beside it, with a line for each sequence
TRAINING_RECORD = "training.json"
FINE_TUNING_RECORD = "fine-tuning.json"
ONLINE_DRAFTER = "online-drafter"  # a folder, in that of a run or of a server's start
CHECKPOINT = "checkpoint.safetensors"
ANSWERS_INDEX = "answers.json"
QUANTIZE_RECORD = "quantize.json"
EXPORT_RECORD = "export.json"
REPORT_LISTING = "report.checksums.json"

RUN_VERSION = 1  # all a run's files share it, but for costs.json
_LABELS = filling(accept="match", lossy=False, costs="measured")
MANIFEST_FORMAT = FileFormat(
    RUN_VERSION, [_LABELS, filling(weights_expanded=False, kv_bits=None, grammar=None)]
)
SUMMARY_FORMAT = FileFormat(RUN_VERSION, [_LABELS])
SERVED_FORMAT = FileFormat(1)
# Fills in the fields that an older line of generations.jsonl lacks.
migrate_generation = filling(text="", comparable=True, shared_cores=False)


@dataclass(frozen=True)
class JobKind:
    holds: str  # what messages call its contents
    # Names or globs, in the order of writing. The first claims the folder. The last ends the job.
    files: tuple[str, ...]
    markers: tuple[str, ...] = ()  # files that show a folder to be of this kind
    results: tuple[str, ...] = ()  # files that must be unchanged for the job to be skipped
    temporary: tuple[str, ...] = ()  # files that only an unfinished job needs
    option: str = "output_dir"  # the option that names the folder
    starts_empty: bool = False  # whether any other file bars a new job
    waits: bool = False  # whether jobs share the folder, and wait for its lock
    takes_turn: bool = True  # whether it waits for the cores

    @property
    def foreign_markers(self) -> set[str]:
        """The markers of the other kinds whose files this one could overwrite."""
        overlapping = [kind for kind in KINDS if set(kind.files) & set(self.files)]
        markers = {marker for kind in overlapping for marker in kind.markers}
        return markers - {*self.files, *self.markers}


KINDS = (
    RUN := JobKind(
        "a run",
        (
            CONFIG,
            MANIFEST,
            COSTS,
            PROMPTS,
            GENERATIONS,
            ROUNDS,
            REJECTIONS,
            TOKENS,
            f"{ONLINE_DRAFTER}*",
            SUMMARY,
            RECEIPT,
        ),
        markers=(MANIFEST, GENERATIONS),
        # A user may delete the prompts before sharing a run, so they are no result.
        results=(MANIFEST, COSTS, GENERATIONS, ROUNDS, REJECTIONS, TOKENS, SUMMARY),
        temporary=(JOURNAL, LEARNED),
    ),
    TRACE := JobKind(
        "a trace",
        (CONFIG, INPUTS, TRACE_DRAFTS, COSTS, TRACE_INDEX),
        markers=(INPUTS, TRACE_INDEX),
        results=(INPUTS, TRACE_DRAFTS, COSTS, TRACE_INDEX),
    ),
    REPLAY := JobKind(
        "a replay",
        (CONFIG, COSTS, ROUNDS, RECEIPT, SUMMARY),
        markers=(SUMMARY,),
        results=(COSTS, ROUNDS, SUMMARY),
        takes_turn=False,
    ),
    TRAFFIC := JobKind(
        "served traffic", (CONFIG, "start-*"), markers=(f"*/{SERVED}",), takes_turn=False
    ),
    # A drafter's own files come before the card.
    TRAINING := JobKind(
        "a training run",
        (TRAINING_RECORD, CONFIG, INPUTS, "README.md"),
        markers=(TRAINING_RECORD,),
        temporary=(CHECKPOINT,),
    ),
    FINE_TUNED := JobKind("a fine-tuned drafter", (FINE_TUNING_RECORD,), takes_turn=False),
    ANSWERS := JobKind(
        "answers",
        (ANSWERS_INDEX,),
        option="train.answers",
        starts_empty=True,
        waits=True,
        takes_turn=False,  # the training that they are for has the turn
    ),
    QUANTIZED := JobKind(
        "a quantised model", (QUANTIZE_RECORD, "*.safetensors", "config.json"), starts_empty=True
    ),
    EXPORT := JobKind(
        "an export",
        (EXPORT_RECORD, "decoder.*", "model.safetensors", "config.json"),
        results=(
            "decoder.*",
            "decoder.*/**/*",
            "model.safetensors",
            "config.json",
            "tokenizer.json",
        ),
        starts_empty=True,
    ),
    TUNING := JobKind("a tuning", (COSTS,)),
    GENERATION := JobKind("a record", ("generation.json",)),
    CHECK := JobKind("a record", ("check.json", "check.md")),
    RECOMMENDATION := JobKind("a recommendation", ("recommendation.json", CONFIG)),
    REPORT := JobKind("a report", (REPORT_LISTING,), takes_turn=False),
)
