"""The options: their types, and reading and saving them. Their defaults are in configs/."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from specdec.errors import SpecdecError, check_integer, check_number
from specdec.options.saved import IMPLIED_ARGUMENTS, UNSAVED, with_implied_arguments
from specdec.store.home import with_full_paths, with_short_paths

CLASS_GROUPS = ("drafter", "gate", "accept")  # in which `_target_` may name a user's class
# OmegaConf reads the text ??? as a missing value, and has no escape for it. So a literal ??? is
# prefixed with a Unicode noncharacter, which `read_config` removes.
QUESTION_MARKS = "\ufdd0???"


@dataclass
class TargetConfig:
    path: str
    weights: str = "stored"
    kernels: str = "auto"
    threads: int | None = None
    adapter: str | None = None
    kv_bits: int | None = None
    calibration: str | None = None
    exact: bool = False
    rows: Any = None  # a count or a list of them
    mtp_head: str | None = None  # the checkpoint with its MTP head, if `path` has lost that
    small_model: str | None = None  # what drafter=model uses unless drafter.path is given


@dataclass
class DataConfig:
    path: str | None = None
    limit: int | None = None
    categories: Any = None  # a name or a list of them
    seed: int = 0
    name: str | None = None  # on the hub; `path` is then a local copy of it
    subset: str | None = None
    split: str | None = None
    column: str | None = None
    encoding: str | None = None
    template: str | None = None
    ignore: Any = None  # a field's name or a list of them
    skip_unusable: bool = False
    tasks: dict[str, list[str]] = field(default_factory=dict)  # {report column: categories}


@dataclass
class ChatConfig:
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class WandbConfig:
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    mode: str | None = None


@dataclass
class ReportConfig:
    seen: Any = None  # a task or a list of them
    split: bool = False


@dataclass
class ExportConfig:
    format: str = "speculators"


@dataclass
class QuantizeConfig:
    rotate: bool = False


@dataclass
class ServeConfig:
    keep_text: bool = False
    allow_no_key: bool = False
    queue: int = 256
    cache_bytes: int | None = None
    prefix_bytes: int = 2**30
    grace_seconds: float = 10.0


@dataclass
class RecommendConfig:
    seconds: float = 300.0


@dataclass
class LoadConfig:
    rate: float | None = None  # requests a second


@dataclass
class SamplingConfig:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float


@dataclass
class GrammarConfig:
    json_schema: str | None = None  # its file
    regex: str | None = None


@dataclass
class Config:
    target: TargetConfig
    drafter: dict[str, Any]  # `_target_` and its arguments, as is `gate`
    gate: dict[str, Any]
    accept: dict[str, Any]  # the same, or a built-in `rule`
    data: DataConfig
    sampling: SamplingConfig
    max_tokens: int
    seed: int
    batch_size: int = 1
    prompt: str | None = None
    image: Any = None  # a file or a list of them
    stop: Any = None  # a string or a list of them
    chat: ChatConfig = field(default_factory=ChatConfig)
    grammar: GrammarConfig = field(default_factory=GrammarConfig)
    also: dict[str, dict[str, Any]] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)  # checked by specdec.training
    host: str = "127.0.0.1"
    port: int = 8000
    serve: ServeConfig = field(default_factory=ServeConfig)
    load: LoadConfig = field(default_factory=LoadConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    quantize: QuantizeConfig = field(default_factory=QuantizeConfig)
    recommend: RecommendConfig = field(default_factory=RecommendConfig)
    explain: int = 32
    costs: str | None = None
    foreign_costs: bool = False
    trace: str | None = None
    repeat: int = 0
    output_dir: str | None = None
    skip_finished: bool | None = None
    logger: str | None = None
    wandb: WandbConfig = field(default_factory=WandbConfig)
    runs: str | None = None
    baseline: str | None = None
    report: ReportConfig = field(default_factory=ReportConfig)


def read_config(composed: DictConfig, typed: Collection[str] = ()) -> Config:
    """Resolves and type-checks what Hydra composed. `typed` names the command line's options."""
    OmegaConf.to_container(composed, throw_on_missing=True)  # or the merge would fill in a default
    config = cast(Config, OmegaConf.to_object(OmegaConf.merge(Config, composed)))
    config = _with_full_paths(config)
    for group in CLASS_GROUPS:
        node = getattr(config, group)
        if f"{group}._target_" in typed:
            node = _without_inherited(node, group, typed)
        setattr(config, group, with_implied_arguments(node))
    config.also = with_implied_arguments(config.also)
    config.stop, config.image = _strings(config.stop), _strings(config.image) or None
    config.data.categories = _strings(config.data.categories)
    config.data.ignore = _strings(config.data.ignore)
    config.report.seen = _strings(config.report.seen)
    _restore_question_marks(config)
    if config.logger not in (None, "none", "wandb"):
        raise SpecdecError(f"Unknown logger {config.logger!r}. Choose wandb, or leave it out.")
    if config.wandb.mode not in (None, "online", "offline", "disabled"):
        raise SpecdecError(f"wandb.mode must be online or offline, not {config.wandb.mode!r}.")
    check_integer("max_tokens", config.max_tokens, 0)
    check_integer("batch_size", config.batch_size, 1, 1024)
    check_integer("explain", config.explain, 0)
    if config.load.rate is not None:
        check_number("load.rate", config.load.rate, 1e-6, 1e6)
    if config.data.limit is not None:
        check_integer("data.limit", config.data.limit, 1)
    return config


def saved_options(config: Config, training: bool = False) -> dict[str, Any]:
    """The options to write to config.yaml. `output_dir` is cleared, so a rerun gets its own."""
    left_out = UNSAVED if training else (*UNSAVED, "train")
    options = {k: v for k, v in asdict(config).items() if k not in left_out}
    return with_short_paths(options) | {"output_dir": None}


def _with_full_paths(section: Any, at: str = "") -> Any:
    """A saved config has ~ for the home folder."""
    for name, value in vars(section).items():
        change = _with_full_paths if is_dataclass(value) else with_full_paths
        setattr(section, name, change(value, f"{at}{name}."))
    return section


def _without_inherited(node: dict[str, Any], group: str, typed: Collection[str]) -> dict[str, Any]:
    """Drops the built-in class's default arguments when the user's `_target_` replaces it."""
    unset = [{"rule": node.get("rule")}] if group == "accept" else IMPLIED_ARGUMENTS.values()
    for defaults in unset:
        untouched = {k: v for k, v in defaults.items() if f"{group}.{k}" not in typed}
        if untouched.items() <= node.items():
            node = {k: v for k, v in node.items() if k not in untouched}
    return node


def _restore_question_marks(section: Any) -> None:
    for name, value in vars(section).items():
        if is_dataclass(value):
            _restore_question_marks(value)
        elif isinstance(value, list):
            value[:] = ["???" if item == QUESTION_MARKS else item for item in value]
        elif value == QUESTION_MARKS:
            setattr(section, name, "???")


def _strings(value: object) -> list[str]:
    items = [] if value is None else value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise SpecdecError(
            f"{str(value)[:60]} is neither text nor a list of it. Put each in quotes."
        )
    return [str(item) for item in items]
