"""Every option, declared once. Help, quoting, saved configs and reports all follow from this."""

from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

from specdec.options.option import MISSING, Kind, Option, at_least, declared, option

# The commands that read an option, by what they do.
PROMPTING = ("generate", "run", "recommend", "trace", "check")
DECODING = (*PROMPTING, "serve", "train")
LOADING = (*DECODING, "tune", "export")
CONVERTING = (*LOADING, "quantize")
ALL = (*CONVERTING, "replay", "report")
READING = ("run", "recommend", "trace", "check", "train")
GATING = ("generate", "run", "recommend", "trace", "serve", "replay")
PRICING = ("generate", "run", "trace", "check", "serve", "replay")
LOGGING = ("run", "train", "replay")

SERVED_BATCH = 32


@dataclass
class TargetConfig:
    path: str = option(
        MISSING,
        "any hub name or folder",
        kind="path",
        effect="input",
        shared=True,
        defaults={"replay": ""},  # a replay's saved config may have no target
    )
    revision: str | None = option(
        None,
        "a commit, branch or tag on the hub",
        kind="text",
        recorded_as="model_revision",
        shared=True,
    )
    weights: str = option(
        "stored",
        "or bf16, q8, q4-calibrated, ...; a named target has its own",
        recorded_as="weights",
    )
    kernels: str = option("auto", "stock, metal, or an instruction set", recorded_as="kernels")
    threads: int | None = option(None, "for the native kernels", recorded_as="threads")
    adapter: str | None = option(
        None, "a LoRA adapter from mlx-lm", kind="path", recorded_as="model_digest", shared=True
    )
    kv_bits: int | None = option(
        None, "8 or 4 quantises the cache", commands=LOADING, recorded_as="kv_bits"
    )
    calibration: str | None = option(
        None, "prompts to calibrate the weights on", kind="path", recorded_as="model_digest"
    )
    exact: bool = option(
        False, "bit-identical output on a GPU", commands=LOADING, recorded_as="kernels"
    )
    rows: Any = option(None, "the row counts to pad every pass to", commands=LOADING)
    mtp_head: str | None = option(None, kind="path", effect="input")  # drafter=mtp loads it
    small_model: str | None = option(None, kind="path", effect="input")  # drafter=model loads it
    drafters: Any = option([], kind="text", many=True, effect="none")  # for drafter=auto
    # A named target's hidden size, layers and vocabulary, by which its copies are known.
    shape: list[int] = option([], effect="none")


@dataclass
class DataConfig:
    path: str | None = option(None, "JSON Lines, JSON, YAML, CSV, Parquet or text", kind="path")
    limit: int | None = option(None, "take a sample of the prompts", limits=at_least(1))
    categories: Any = option([], "take only these categories", kind="text", many=True)
    seed: int = option(0, "keys the sample")
    name: str | None = option(None, "a data set on the hub", kind="path")
    subset: str | None = option(None)
    split: str | None = option(None, kind="text")
    column: str | None = option(None, "the column that holds the prompts", kind="text")
    encoding: str | None = option(None)
    template: str | None = option(None, "text to put round {prompt}", kind="text", sweeps=False)
    ignore: Any = option([], kind="text", many=True)
    skip_unusable: bool = option(False)
    tasks: dict[str, list[str]] = option({})  # each column of a report, with its categories


@dataclass
class SamplingConfig:
    temperature: float = option(0.0, "0 is greedy")
    top_k: int = option(0, "keep this many tokens; 0 keeps all")
    top_p: float = option(1.0, "keep this much of the probability")
    min_p: float = option(0.0, "drop tokens below this share of the likeliest")
    repetition_penalty: float = option(1.0, "on every token of the prompt and the output")
    presence_penalty: float = option(0.0, "off the logit of each token that the output has")
    frequency_penalty: float = option(0.0, "likewise, for each time that it has it")


@dataclass
class ChatConfig:
    template_kwargs: dict[str, Any] = option({})


@dataclass
class GrammarConfig:
    json_schema: str | None = option(
        None, "hold the output to this file's schema", kind="path", recorded_as="grammar"
    )
    regex: str | None = option(
        None, "hold the output to a pattern", kind="verbatim", recorded_as="grammar"
    )


@dataclass
class TrainConfig:
    init: str | None = option(None, "a drafter to fine-tune", kind="path")
    loss: Any = option("kl", "or ce or lk", kind="class")
    answers: str | None = option(None, "where to keep the target's answers", kind="path")
    tokens: int | None = option(None, "stop answering at this many", limits=at_least(1))
    taps: Any = option([])
    held_out: int = option(96, "prompts to evaluate on", limits=at_least(1))
    vocabulary: int | None = option(8192, "tokens that the drafter scores", limits=at_least(1))
    epochs: float = option(2.0, "passes over the answers", limits=(1e-4, 1e4))
    batch_tokens: int = option(2048, "tokens in a step", limits=at_least(1))
    learning_rate: float = option(0.005, "at its peak", limits=(1e-9, 1))
    weight_decay: float = option(0.2, limits=(0, 1))
    temperature: float = option(1.0, limits=(0.01, 100))
    byte_products: bool = option(True)
    weights: str = option("bf16", "the format to save in", choices=("bf16", "f32", "q8", "q4"))
    width: int = option(4)
    evaluations: int = option(4, limits=(1, 1000))
    checkpoint_seconds: float = option(120.0, limits=(0, 1e9))


@dataclass
class ServeConfig:
    keep_text: bool = option(False, "store prompts and answers in the records", typed_only=True)
    keep_learned: bool = option(False, "save an online drafter at the end", typed_only=True)
    allow_no_key: bool = option(False, typed_only=True)
    queue: int = option(256, "requests that may wait beyond the batch")
    cache_bytes: int | None = option(None)
    prefix_bytes: int | None = option(None)
    grace_seconds: float = option(10.0)


@dataclass
class LoadConfig:
    rate: float | None = option(None, "prompts that arrive a second, at random", limits=(1e-6, 1e6))


@dataclass
class RecommendConfig:
    seconds: float = option(300.0, "the time to take", limits=(1, 86400))


@dataclass
class ExportConfig:
    format: str = option("speculators", "for a drafter, or ncnn or coreml for a target")
    context: int | None = option(None, "the tokens that a graph holds", limits=(16, 65536))
    verifier: str | None = option(None, "the model that vLLM is to load", kind="path")


@dataclass
class QuantizeConfig:
    rotate: bool = option(False, "save it in a rotated basis")


@dataclass
class WandbConfig:
    project: str | None = option(None, kind="text")
    entity: str | None = option(None)
    group: str | None = option(None, kind="text")
    mode: str | None = option(None, choices=("online", "offline", "disabled"))


@dataclass
class ReportConfig:
    style: str = option(
        "acl", "or icml or neurips, for widths and fonts", choices=("acl", "icml", "neurips")
    )
    names: dict[str, Any] = option(
        {}, "of methods, tasks and targets, as in {mtp:Ours,qa:QA}", kind="text"
    )
    order: Any = option([], "the methods, tasks and targets to put first", kind="text", many=True)
    seen: Any = option([], "tasks that a drafter was trained on", kind="text", many=True)
    split: bool = option(False, "make a report for each group of comparable runs")


@dataclass
class Config:
    """An option with no help is left out of --help. The docs describe them all."""

    prompt: str | None = option(
        None, "any text, taken as typed", kind="verbatim", commands=PROMPTING, shared=True
    )
    image: Any = option(
        None, "an image for the prompt", kind="path", many=True, commands=PROMPTING, shared=True
    )
    target: TargetConfig = option(
        TargetConfig,
        "smollm2-1.7b (default), smollm2-360m, smollm2-135m, qwen3-1.7b, gpt2, ...",
        is_group=True,
        effect="decoding",
        commands=CONVERTING,
    )
    drafter: dict[str, Any] = option(
        MISSING,
        "auto (default), model, ngram, mtp, dflash, dflash2, eagle3, suffix, mix, none, ...",
        kind="class",
        is_group=True,
        effect="method",
        commands=LOADING,
        defaults={"replay": {}},
    )
    also: dict[str, dict[str, Any]] = option({}, kind="class", commands=("run", "tune"))
    gate: dict[str, Any] = option(
        MISSING,
        "cost (default), fixed, bandit, reference, threshold, heuristic",
        kind="class",
        is_group=True,
        effect="method",
        commands=GATING,
    )
    accept: dict[str, Any] = option(
        MISSING,
        "match (default), ratio, block, recursive, traversal, or the lossy typical",
        kind="class",
        is_group=True,
        effect="method",
        commands=(*GATING, "check"),
    )
    costs: str | None = option(
        None,
        "a cost table's file, or one that ships, such as m1-max",
        kind="path",
        effect="method",
        commands=PRICING,
        recorded_as="costs",
    )
    foreign_costs: bool = option(False, commands=PRICING)
    data: DataConfig = option(
        DataConfig,
        "spec-bench, mt-bench, gsm8k, humaneval, mbpp",
        is_group=True,
        commands=READING,
        shared=True,
    )
    max_tokens: int = option(
        128,
        "new tokens for each answer",
        effect="decoding",
        commands=DECODING,
        limits=at_least(0),
        defaults={"serve": 4096},
    )
    batch_size: int = option(
        1,
        f"sequences that are decoded together; a run takes 1, or {SERVED_BATCH} under load",
        effect="decoding",
        commands=("run", "check", "serve", "train", "replay"),
        recorded_as="batch_size",
        limits=(1, 1024),
        defaults={"serve": SERVED_BATCH, "train": 32, "run": None},  # see `batch_size_at`
    )
    seed: int = option(0, "keys the draws", commands=(*PROMPTING, "train"))
    stop: Any = option(
        [], "text that ends an answer", kind="text", many=True, effect="decoding", commands=DECODING
    )
    sampling: SamplingConfig = option(SamplingConfig, effect="decoding", commands=DECODING)
    chat: ChatConfig = option(ChatConfig, effect="decoding", commands=DECODING, shared=True)
    grammar: GrammarConfig = option(
        GrammarConfig, effect="decoding", commands=("generate", "run", "recommend")
    )
    load: LoadConfig = option(LoadConfig, effect="decoding", commands=("run",))
    name: str | None = option(
        None, "the run's name in tables", kind="text", effect="method", commands=("run",)
    )
    trace: str | None = option(
        None, "the output_dir of `specdec trace`", kind="path", commands=("replay",)
    )
    repeat: int = option(0, commands=ALL)
    train: TrainConfig = option(TrainConfig, effect="training", commands=("train",))

    # A rerun must never upload or listen unasked, so none of the rest is saved.
    explain: int = option(
        32, "outputs to look for causes in", effect="none", commands=("run",), limits=at_least(0)
    )
    record_tokens: bool = option(
        False, "keep each token's draft, confidence and entropy", effect="none", commands=("run",)
    )
    skip_finished: bool | None = option(None, effect="none", commands=("run", "trace"))
    logger: str | None = option(
        None, "wandb also logs there", effect="none", commands=LOGGING, choices=("wandb", "none")
    )
    wandb: WandbConfig = option(WandbConfig, effect="none", commands=LOGGING)
    host: str = option(
        "127.0.0.1",
        "any other needs a key in SPECDEC_API_KEY",
        kind="text",
        effect="none",
        commands=("serve",),
    )
    port: int = option(8000, "0 takes a free one", effect="none", commands=("serve",))
    serve: ServeConfig = option(ServeConfig, effect="none", commands=("serve",))
    recommend: RecommendConfig = option(RecommendConfig, effect="none", commands=("recommend",))
    export: ExportConfig = option(ExportConfig, effect="none", commands=("export",))
    quantize: QuantizeConfig = option(QuantizeConfig, effect="none", commands=("quantize",))
    runs: str | None = option(
        None,
        "a run, a sweep or a server's records",
        kind="path",
        effect="none",
        commands=("report",),
    )
    baseline: str | None = option(
        None, "the run to compare the others with", kind="path", effect="none", commands=("report",)
    )
    report: ReportConfig = option(ReportConfig, effect="none", commands=("report",))
    output_dir: str | None = option(
        None, "where to write", kind="path", sweeps=False, effect="none", commands=ALL
    )


FIELDS = dict(declared(Config))
# `Config` has no field for these.
OPTIONS = FIELDS | {
    "drafter.path": Option(None, "the drafter's hub name or folder", "path", "method", LOADING),
    "drafter.online": Option(
        None, "true trains it while it is used", "class", "method", ("run", "serve", "trace")
    ),
    "gate.width": Option(None, "the most tokens in a draft", "class", "method", GATING),
    "experiment": Option(None, "a named set of options", is_group=True, commands=ALL),
    "hydra": Option(None, commands=ALL),
}
CLASS_GROUPS = [name for name, found in FIELDS.items() if found.kind == "class" and found.is_group]
# The arguments of a drafter, at any depth, that may name a file.
DRAFTER_FILES: dict[str, Kind] = {
    "path": "path",
    "corpus": "path",
    "draft_vocab": "path_or_value",
    "calibration": "path_or_value",
}


def find_option(name: str) -> Option | None:
    """The option of this dotted name, or else the nearest one that it lies within."""
    parts = name.split(".")
    names = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((OPTIONS[name] for name in names if name in OPTIONS), None)


def kind_of(name: str) -> Kind:
    first, *rest = name.split(".")
    if first in ("drafter", "also") and rest and rest[-1] in DRAFTER_FILES:
        return DRAFTER_FILES[rest[-1]]
    if first in ("drafter", "also") and rest[-2:-1] == ["data"]:  # how a corpus is read
        return kind_of(f"data.{rest[-1]}")
    return found.kind if (found := find_option(name)) else "value"


def is_read_by(name: str, command: str) -> bool:
    found = OPTIONS.get(name) or OPTIONS.get(name.partition(".")[0].partition("/")[0])
    return found is not None and command in found.commands


def batch_size_at(rate: float | None) -> int:
    """A run's default. Under load, it batches as a server does."""
    return SERVED_BATCH if rate else 1


def defaults(command: str = "") -> dict[str, Any]:
    """Every option's default under this command, as nested data."""
    values = asdict(Config())
    for name, found in FIELDS.items():
        if command in found.defaults:
            *sections, last = name.split(".")
            reduce(dict.__getitem__, sections, values)[last] = found.defaults[command]
    return values
