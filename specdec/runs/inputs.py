"""What a job's options name: its target and its costs, and a fingerprint of its inputs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from specdec.costs import CostTable, cost_key, find_costs
from specdec.runs.manifest import prompt_hash
from specdec.runs.prompt_rows import Conversation
from specdec.speculation import Drafter
from specdec.target import Target, prompt_encoder
from specdec.target.checkpoint import find_checkpoint
from specdec.target.text import Encoder


@dataclass(frozen=True)
class LazyTarget:
    """A target whose weights are not read for a job that is skipped or refused."""

    path: str
    adapter: str | None
    load: Callable[[], Target]  # gives the same target each time


def loaded(target: Target | LazyTarget) -> Target:
    return target.load() if isinstance(target, LazyTarget) else target


def encoder_of(target: Target | LazyTarget) -> Encoder:
    return prompt_encoder(target.path) if isinstance(target, LazyTarget) else target.encode


def fingerprint(
    target: Target | LazyTarget,
    drafter: Drafter | None,
    conversations: Sequence[Conversation],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The inputs that can change while the options stay the same, by their names in a manifest."""
    inputs = {"prompt_hash": prompt_hash(conversations)}
    # Only an adapter or a local drafter needs the weights to be told from its earlier self.
    if isinstance(target, LazyTarget) and not (
        target.adapter or _names_a_file(options.get("drafter"))
    ):
        return inputs | {"model_revision": find_checkpoint(target.path).revision}
    target = loaded(target)
    if drafter is not None:
        drafter.attach(target)
    return inputs | {"model_revision": target.revision, "drafter_key": drafter and drafter.cost_key}


def fitting_costs(
    given: CostTable | None, target: Target, drafters: Sequence[Drafter]
) -> CostTable:
    """The given table, with prices for these drafters, or else this machine's."""
    if given is None:
        return find_costs(target, *drafters)
    given.check_fits(cost_key(target))
    for drafter in drafters:
        drafter.attach(target)
        given = given.with_drafter(drafter.cost_key, partial(find_costs, target, drafter))
    return given


def _names_a_file(node: object) -> bool:
    if isinstance(node, dict):
        return any(map(_names_a_file, node.values()))
    return isinstance(node, str) and os.path.exists(node)
