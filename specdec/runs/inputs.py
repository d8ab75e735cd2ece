"""What a job's options name: its target and its costs, and a fingerprint of its inputs."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from specdec.chat.encoding import Encoder
from specdec.checkpoints.adapter import adapted_digest
from specdec.checkpoints.checkpoint import Checkpoint
from specdec.checkpoints.hub import at_revision
from specdec.costs import CostTable
from specdec.costs.store import cost_key, find_costs
from specdec.kernels import Kernels, select_kernels
from specdec.loading.fitting import fetch_checkpoint
from specdec.options.config import saved_options
from specdec.options.plugins import is_complete
from specdec.options.schema import CLASS_GROUPS, Config, TargetConfig
from specdec.prompts.rows import Conversation
from specdec.runs.manifest import prompt_hash
from specdec.speculation import Drafter, traits_of
from specdec.speculation.digests import code_of, weights_of
from specdec.store.hashes import digest_of
from specdec.store.home import full_path
from specdec.store.kinds import MANIFEST, TRACE_INDEX
from specdec.store.sources import short_hash
from specdec.store.turns import taking_turn
from specdec.target import Target, prompt_encoder

JOB_MARKS = {MANIFEST, TRACE_INDEX, "multirun.yaml"}


@dataclass(frozen=True)
class LazyTarget:
    """A target whose weights are not read for a job that is skipped or refused."""

    config: TargetConfig
    load: Callable[[], Target]  # gives the same target each time

    @property
    def is_altered(self) -> bool:
        """Whether its digest is not simply its checkpoint's."""
        return bool(self.config.adapter or self.config.calibration)


def model_source(config: TargetConfig) -> str:
    return at_revision(config.path, config.revision)


def checkpoint_of(config: TargetConfig) -> Checkpoint:
    return fetch_checkpoint(model_source(config), config.weights)


def pinned_options(config: Config, training: bool = False) -> dict[str, Any]:
    """The options to save. They name a hub model's commit, so that a rerun gets the same files."""
    commit = checkpoint_of(config.target).commit
    return saved_options(replace(config, target=replace(config.target, revision=commit)), training)


def kernels_of(target: Target | LazyTarget) -> Kernels:
    if isinstance(target, LazyTarget):
        return select_kernels(target.config.kernels, target.config.threads, target.config.exact)
    return target.kernels


def loaded(target: Target | LazyTarget) -> Target:
    if not isinstance(target, LazyTarget):
        return target
    with taking_turn(kernels_of(target).cpu_threads):  # converting weights would slow a timed job
        return target.load()


def encoder_of(target: Target | LazyTarget) -> Encoder:
    return (
        prompt_encoder(checkpoint_of(target.config).source)
        if isinstance(target, LazyTarget)
        else target.encode
    )


def fingerprint(
    target: Target | LazyTarget,
    drafter: Drafter | None,
    conversations: Sequence[Conversation],
    options: Mapping[str, Any],
    costs: CostTable | None,
    others: Sequence[object] = (),
) -> dict[str, Any]:
    """The inputs that can change while the options stay the same, by their names in a manifest.

    Args:
        costs: the table that was given, if any.
        others: the gate, the rule and whatever else has code that decides the result.
    """
    inputs: dict[str, Any] = {"prompt_hash": prompt_hash(conversations)}
    if any(references := [conversation.references for conversation in conversations]):
        inputs["references_digest"] = short_hash(references)
    attaches = drafter is not None and traits_of(drafter).attaches
    if isinstance(target, LazyTarget) and not (target.is_altered or attaches):
        checkpoint = checkpoint_of(target.config)
        revision, digest = checkpoint.revision, adapted_digest(checkpoint, None)
    else:
        target = loaded(target)
        revision, digest = target.revision, target.digest
        if drafter is not None:
            drafter.attach(target)
    nodes = [options.get(group) for group in CLASS_GROUPS]
    named = [digest_of([file]) for file in _named_files(nodes)]
    if not is_complete(nodes):  # an argument that no config can hold may have changed
        named.append(uuid.uuid4().hex)
    weights = weights_of(drafter, *others)
    return inputs | {
        "model_revision": revision,
        "model_digest": digest,
        "drafter_key": drafter.cost_key if drafter else None,
        "data_digest": short_hash([weights, named]) if weights or named else None,
        "code_digest": code_of(drafter, *others),
        "costs_digest": short_hash(asdict(costs)) if costs else None,
    }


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


def _named_files(nodes: list[Any]) -> Iterator[Path]:
    """The files that the arguments of a user's own classes name, directly or by their folder."""
    for text in _arguments(nodes):
        if os.path.isfile(path := full_path(text)):
            yield Path(path)
        elif os.path.isdir(path):
            files = sorted(filter(Path.is_file, Path(path).glob("[!.]*")))
            if JOB_MARKS.isdisjoint(file.name for file in files):  # a job's output is no input
                yield from files


def _arguments(node: object, is_users: bool = False) -> Iterator[str]:
    if isinstance(node, dict):
        if "_target_" in node:
            is_users = not str(node["_target_"]).startswith(("specdec.", "drafters."))
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from _arguments(item, is_users)
    elif isinstance(node, str) and is_users:
        yield node
