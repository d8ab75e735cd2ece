"""Makes the library's objects from a config."""

import gc
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from specdec.chat.images import Image, add_images
from specdec.cli.auto import first_fitting, listed_drafters
from specdec.cli.classes import make
from specdec.costs import CostTable
from specdec.engine.grammar import Grammar, read_schema
from specdec.errors import SpecdecError
from specdec.kernels import select_kernels
from specdec.loading.load import load_target
from specdec.options.schema import Config, DataConfig
from specdec.prompts import Conversation, read_prompts
from specdec.prompts.reading import as_conversations
from specdec.runs.arms import Arm, PlannedArm, plan_arm, request_of
from specdec.runs.inputs import LazyTarget, checkpoint_of, encoder_of, loaded
from specdec.sampling import AcceptRule, find_rule
from specdec.speculation import Drafter, Gate
from specdec.system.memory import release_memory
from specdec.target import Target

FOR_DRAFTERS = ("small_model", "mtp_head", "drafters", "shape")  # among the target's options
_loaded: dict[str, Target] = {}  # a sweep's jobs share their target


def build_target(config: Config, beside: Sequence[Config] = ()) -> Target:
    """Loads the target, or reuses it. If one is loaded that no config `beside` this one needs,
    all are unloaded first."""
    if (key := repr(options := target_options(config))) not in _loaded:
        wanted = {repr(target_options(other)) for other in beside}
        if not _loaded.keys() <= wanted:
            unload_target()
        _loaded[key] = load_target(**options)
    return _loaded[key]


def target_options(config: Config) -> dict[str, Any]:
    return {k: v for k, v in asdict(config.target).items() if k not in FOR_DRAFTERS}


def unload_target() -> None:
    _loaded.clear()
    gc.collect()
    release_memory()


def lazy_target(config: Config, beside: Sequence[Config] = ()) -> LazyTarget:
    return LazyTarget(config.target, lambda: build_target(config, beside))


def thread_count(config: Config) -> int | None:
    """The threads that the target will use, known before it is loaded."""
    return select_kernels(config.target.kernels, config.target.threads).cpu_threads


def read_conversations(config: Config) -> list[Conversation]:
    """Those of data.*, or the one of prompt=."""
    if config.prompt is None and config.image:
        raise SpecdecError('image= goes with prompt=. In a file, give each row its own "image".')
    found: list[Conversation]
    if config.prompt is None:
        found = read_data(config.data)
    elif (config.data.path or config.data.name) is None:
        add_images(message := {"role": "user", "content": config.prompt}, images(config))
        found = [replace(Conversation.of_chat([message], [], {}), prompt_id="prompt")]
    else:
        raise SpecdecError("Both prompt= and data.path= are given. Leave one out.")
    found = as_conversations(found, config.chat.template_kwargs)
    if config.data.skip_unusable:
        from specdec.runs.compare import check_lengths  # it loads pandas and SciPy

        return check_lengths(found, encoder_of(lazy_target(config)), skip=True)
    return found


def images(config: Config) -> list[Image]:
    return [Image.of(file) for file in config.image or ()]


def read_data(data: DataConfig) -> list[Conversation]:
    if data.path is None and data.name is None and (data.tasks or data.split or data.subset):
        raise SpecdecError("These prompts are not on the hub. Give a local copy as data.path=FILE.")
    return read_prompts(**{k: v for k, v in asdict(data).items() if k != "tasks"})


def build_arm(config: Config, beside: Sequence[Config] = (), folder: str | None = None) -> Arm:
    arm = Arm(
        gate=build_gate(config),
        accept=build_rule(config),
        costs=given_costs(config),
        target=lazy_target(config, beside),
        options={"constraint": build_grammar(config)},
        folder=folder,
    )
    request_of(config)  # bad options are refused before drafter=auto loads the target
    config, drafter = choose_drafter(config, beside)
    return replace(arm, drafter=drafter, config=config)


def plan(config: Config) -> PlannedArm:
    """The arm of a command that drives an engine itself."""
    return plan_arm(build_arm(config), None, lazy_target(config), None, {})


def choose_drafter(config: Config, beside: Sequence[Config] = ()) -> tuple[Config, Drafter | None]:
    """The drafter, and a config that names it in the place of any `drafter=auto`."""
    if not config.drafter.get("auto"):
        return config, build_drafter(config.drafter)
    entries = listed_drafters(checkpoint_of(config.target), config.target.drafters)
    load = partial(loaded, lazy_target(config, beside))
    node, drafter = first_fitting(entries, config.target.path, load)
    return replace(config, drafter=node), drafter


def build_drafter(node: dict[str, Any]) -> Drafter | None:
    return make(node, Drafter) if node.get("_target_") else None  # type: ignore[type-abstract]


def build_gate(config: Config) -> Gate:
    return make(config.gate, Gate)  # type: ignore[type-abstract]


def build_rule(config: Config) -> AcceptRule:
    node = config.accept
    if "_target_" in node:
        return make(node, AcceptRule)  # type: ignore[type-abstract]
    if unknown := node.keys() - {"rule"}:
        raise SpecdecError(
            f"A built-in rule has no option 'accept.{min(unknown)}'. "
            "Leave it out, or name a class of your own with accept._target_=."
        )
    return find_rule(str(node.get("rule")))


def build_grammar(config: Config) -> Grammar | None:
    path, regex = config.grammar.json_schema, config.grammar.regex
    if path is None and regex is None:
        return None
    return Grammar(None if path is None else read_schema(path), regex)


def given_costs(config: Config) -> CostTable | None:
    table = None if config.costs is None else CostTable.load(config.costs)
    return table.as_foreign() if table and config.foreign_costs else table
