"""What a run was: the options that tell its method from others, as its records bear them out."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import pandas as pd

from specdec.analysis.metrics import tree_nodes
from specdec.options.schema import FIELDS, find_option

Settings = dict[str, Any]

# What else a method's runs must share. A label shows one only if nothing else tells it apart.
MADE_FROM = {
    "commit": "commit",
    "source_digest": "source",
    "code_digest": "code",
    "model_digest": "model",
    "data_digest": "data",
    "costs_digest": "table",
}
# The options whose outcome the manifest records, by the manifest's field.
RECORDED = {
    option.recorded_as: option
    for option in reversed(FIELDS.values())
    if option.recorded_as and option.effect in ("method", "decoding")
}
FLAGS = {
    "synthetic": "not a real drafter",
    "lossy": "lossy",
    "weights_expanded": "expanded weights",
}
TREE = re.compile(r", tree of \d+")


def asked_settings(row: Mapping[Any, Any]) -> Settings:
    """From a row of `Runs.runs`. Runs with equal settings are pooled."""
    given = {key: value for key, value in row.items() if isinstance(value, list) or pd.notna(value)}
    drafter = given.get("drafter", "none")
    settings: Settings = {
        "drafter": drafter,
        "gate": given.get("gate"),
        "accept": given["accept"],
        "flags": tuple(text for key, text in FLAGS.items() if given[key]),
        "revision": given.get("drafter_key"),  # differs once a drafter is retrained
    }
    settings |= {k: _hashable(given[k]) for k in ("model", *RECORDED, *MADE_FROM) if k in given}
    settings.pop("model_revision", None)  # a report has one for each model
    for key, value in given.items():
        name = key.removeprefix("config.")
        option = find_option(name) if name != key else None
        unused = ".recipe." in name or (drafter == "none" and name.startswith("gate."))
        if (
            option
            and option.effect in ("method", "decoding")
            and not (option.recorded_as or unused)
        ):
            settings[name] = _hashable(value)
    if settings["costs"] != "measured":
        settings["costs"] = f"{given['config.costs']} (hypothetical)"
    return settings


def as_run(asked: Settings, generations: pd.DataFrame, rounds: pd.DataFrame) -> Settings:
    """Renames a gate, a rule or a batch size that came to less than was asked for."""
    settings = dict(asked)
    if is_fixed(gate := asked["gate"]):
        deepest = rounds.drafted.to_numpy().max(initial=0)
        if nodes := tree_nodes(rounds).to_numpy().max(initial=0):  # a drafter may bring its own
            settings["gate"] = f"{TREE.sub('', gate)}, tree of {nodes}"
        if 0 < deepest < asked.get("gate.width", 0):
            settings["gate"] += f", at most {deepest} deep"
    is_greedy = not asked.get("sampling.temperature")
    if asked["accept"] != "match" and is_greedy and generations.comparable.all():
        settings["accept"] += ", as match"
        settings["flags"] = tuple(flag for flag in asked["flags"] if flag != FLAGS["lossy"])
    prompts = generations.groupby("run").prompt_id.nunique().max()
    if "load.rate" not in asked and prompts < asked.get("batch_size", 1):
        settings["batch_size"] = f"{asked['batch_size']} (filled to {prompts})"
    return settings


def gate_as_run(gate: str | None, nodes: Any, rounds: pd.DataFrame) -> str | None:
    """A gate that asks for trees of `nodes` is named for its chains if it verified no tree.

    The rule, the target or the drafter may take none. The `cost` gate never promises one.
    """
    if not gate or not nodes or gate.startswith("cost") or gate.endswith("chains"):
        return gate
    return gate if tree_nodes(rounds).any() else f"{TREE.sub('', gate)}, as chains"


def is_fixed(gate: object) -> bool:
    return bool(re.match(r"fixed \d", str(gate)))


def chain_width(gate: object, width: Any) -> int | None:
    """The width, if the gate verified chains of that one width."""
    is_chain = is_fixed(gate) and not TREE.search(str(gate))
    return int(width) if is_chain and pd.notna(width) else None


def changes_plain(setting: str) -> bool:
    """Whether the speed of plain decoding depends on it."""
    option = RECORDED.get(setting) or find_option(setting)
    is_decoding = option is not None and option.effect == "decoding"
    return is_decoding or setting in ("model", "commit", "source_digest")


def _hashable(value: Any) -> Hashable:
    """Whole numbers become ints again, since pandas makes floats beside NaN."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, list) else value
