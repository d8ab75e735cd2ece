"""Makes the library's objects from a config."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import Any

from specdec.chat.images import Image, add_images
from specdec.checks.gate import check_gate
from specdec.cli.classes import make
from specdec.cli.config import Config, DataConfig
from specdec.costs import CostTable
from specdec.engine import Request
from specdec.engine.grammar import Grammar, read_schema
from specdec.errors import SpecdecError
from specdec.gates import FixedGate
from specdec.kernels import select_kernels
from specdec.loading.load import load_target
from specdec.prompts import Conversation, read_prompts, select_prompts
from specdec.runs import LazyTarget, check_lengths
from specdec.sampling import AcceptRule, Sampling, find_rule
from specdec.speculation import Drafter, Gate
from specdec.system.cores import taking_turn
from specdec.system.memory import release_memory
from specdec.target import Target, prompt_encoder

REQUEST_OPTIONS = ("max_tokens", "sampling", "seed", "stop", "chat")  # read by all that decode

_loaded: dict[str, Target] = {}  # a sweep's jobs share their target


def build_target(config: Config, beside: Sequence[Config] = ()) -> Target:
    """Loads the target, or reuses it. If one is loaded that no config `beside` this one needs,
    all are unloaded first."""
    if (key := repr(options := _target_options(config))) not in _loaded:
        wanted = {repr(_target_options(other)) for other in beside}
        if not _loaded.keys() <= wanted:
            unload_target()
        _loaded[key] = load_target(**options)
    return _loaded[key]


def _target_options(config: Config) -> dict[str, Any]:
    return {k: v for k, v in asdict(config.target).items() if k not in ("small_model", "mtp_head")}


def unload_target() -> None:
    _loaded.clear()
    gc.collect()
    release_memory()


def lazy_target(config: Config, beside: Sequence[Config] = ()) -> LazyTarget:
    own = config.target
    is_altered = bool(own.adapter or own.calibration)
    kernels = own.kernels, own.threads, own.exact
    return LazyTarget(own.path, is_altered, lambda: build_target(config, beside), *kernels)


def cores_turn(config: Config) -> AbstractContextManager[None]:
    """Waits for the cores that the target will use, before it is loaded."""
    return taking_turn(select_kernels(config.target.kernels, config.target.threads).cpu_threads)


def read_conversations(config: Config) -> list[Conversation]:
    """The prompts. Each carries the chat template's variables, so the prompts' hash covers them."""
    if config.prompt is None and config.image:
        raise SpecdecError('image= goes with prompt=. In a file, give each row its own "image".')
    if config.prompt is None:
        found = read_data(config.data)
    elif (config.data.path or config.data.name) is None:
        add_images(message := {"role": "user", "content": config.prompt}, images(config))
        found = [replace(Conversation.of_chat([message], [], {}), prompt_id="prompt")]
    else:
        raise SpecdecError("Both prompt= and data.path= are given. Leave one out.")
    found = [replace(c, variables={**c.variables, **config.chat.template_kwargs}) for c in found]
    if config.data.skip_unusable:
        return check_lengths(found, prompt_encoder(config.target.path), skip=True)
    return found


def images(config: Config) -> list[Image]:
    return [Image.of(file) for file in config.image or ()]


def read_data(data: DataConfig) -> list[Conversation]:
    if data.path is None and data.name is None and (data.tasks or data.split or data.subset):
        raise SpecdecError("These prompts are not on the hub. Give a local copy as data.path=FILE.")
    found = read_prompts(
        data.path,
        name=data.name,
        subset=data.subset,
        split=data.split,
        column=data.column,
        template=data.template,
        ignore=data.ignore,
        skip_unusable=data.skip_unusable,
        encoding=data.encoding,
    )
    return select_prompts(found, data.categories, data.limit, data.seed)


def build_drafter(node: dict[str, Any]) -> Drafter | None:
    return make(node, Drafter) if node.get("_target_") else None  # type: ignore[type-abstract]


def build_gate(config: Config) -> Gate:
    return make(config.gate, Gate)  # type: ignore[type-abstract]


def build_rule(config: Config) -> AcceptRule:
    node = config.accept
    if "_target_" in node:
        rule = make(node, AcceptRule)  # type: ignore[type-abstract]
        if not rule.lossy:  # its records will say that it is lossless, so that is proved first
            check_gate(FixedGate(), [rule])
        return rule
    if unknown := node.keys() - {"rule"}:
        raise SpecdecError(
            f"A built-in rule has no option 'accept.{min(unknown)}'. "
            "Leave it out, or name a class of your own with accept._target_=."
        )
    return find_rule(str(node.get("rule")))


def build_request(config: Config) -> Request:
    """A request with all the config's decoding settings, and an empty prompt."""
    sampling = Sampling(**asdict(config.sampling))
    return Request([], config.max_tokens, sampling, config.seed, stop=config.stop)


def with_grammar(request: Request, config: Config) -> Request:
    path, regex = config.grammar.json_schema, config.grammar.regex
    if path is None and regex is None:
        return request
    return replace(request, constraint=Grammar(None if path is None else read_schema(path), regex))


def given_costs(config: Config) -> CostTable | None:
    table = None if config.costs is None else CostTable.load(config.costs)
    return table.as_foreign() if table and config.foreign_costs else table
