"""One way to decode the prompts: as a user asks for it, and with every default filled in."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from typing import Any, TypedDict

from specdec.checks.gate import check_gate
from specdec.costs import CostTable
from specdec.engine import Request
from specdec.engine.grammar import Grammar
from specdec.errors import SpecdecError
from specdec.gates import CostGate, FixedGate
from specdec.options.config import saved_options
from specdec.options.option import MISSING, check_values
from specdec.options.plugins import as_data
from specdec.options.schema import (
    Config,
    DataConfig,
    GrammarConfig,
    SamplingConfig,
    TargetConfig,
    batch_size_at,
)
from specdec.prompts.reading import source_of
from specdec.runs.inputs import LazyTarget, pinned_options
from specdec.sampling import AcceptRule, Sampling, find_rule
from specdec.sampling.rules import is_proved
from specdec.speculation import Constraint, Drafter, Gate
from specdec.target import Target


class RunOptions(TypedDict, total=False):
    """The options of `specdec.stream`, with `batch_size`, and `rate` for `load.rate`."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: str | Sequence[str]
    template_kwargs: Mapping[str, Any]
    json_schema: Mapping[str, Any] | None
    regex: str | None
    constraint: Constraint | None
    batch_size: int
    rate: float | None


@dataclass(frozen=True, eq=False)
class Arm:
    """One method in an experiment. With no drafter, it decodes plainly.

    Args:
        gate: by default `CostGate`.
        costs: a table, its file or its name. By default this machine's cached table.
        target: takes the place of the experiment's, as another format of the same model may.
        options: take the place of the experiment's, as in `{"temperature": 0.7}`.
    """

    drafter: Drafter | None = None
    gate: Gate | None = None
    _: KW_ONLY
    accept: str | AcceptRule = "match"
    costs: CostTable | str | os.PathLike[str] | None = None
    target: Target | LazyTarget | None = None
    options: RunOptions = field(default_factory=RunOptions)
    # A command gives these two. Otherwise they follow from the fields above, and from its place.
    config: Config | None = field(default=None, repr=False)
    folder: str | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class PlannedArm:
    config: Config  # saved with its records, to tell this job from another
    target: Target | LazyTarget
    request: Request  # everything but the prompt
    drafter: Drafter | None
    gate: Gate
    rule: AcceptRule
    costs: CostTable | None  # if one was given

    def saved_options(self) -> dict[str, Any]:
        """A loaded target's options have its commit already."""
        is_lazy = isinstance(self.target, LazyTarget)
        return pinned_options(self.config) if is_lazy else saved_options(self.config)


def plan_arm(
    arm: Arm, name: str | None, target: Target | LazyTarget, prompts: object, options: RunOptions
) -> PlannedArm:
    """Refuses bad options. `prompts` is as the caller gave it, since it may know its source."""
    if not isinstance(arm, Arm) or not isinstance(arm.drafter, Drafter | None):
        raise SpecdecError("Give each arm as specdec.Arm(drafter=DRAFTER), with a Drafter object.")
    if not isinstance(arm.gate, Gate | None):
        raise SpecdecError("An arm's gate must be a specdec.Gate object, as in FixedGate(3).")
    target, options = arm.target or target, options | arm.options
    if unknown := options.keys() - RunOptions.__optional_keys__:
        known = ", ".join(RunOptions.__annotations__)
        raise SpecdecError(f"Unknown option {min(unknown)!r}. Choose from: {known}.")
    gate, rule = arm.gate or CostGate(), proved_rule(arm.accept)
    config = arm.config or _config_of(replace(arm, gate=gate), name, target, prompts, options)
    request = replace(request_of(config), constraint=_constraint(options))
    costs = CostTable.load(arm.costs) if isinstance(arm.costs, str | os.PathLike) else arm.costs
    return PlannedArm(config, target, request, arm.drafter, gate, rule, costs)


def request_of(config: Config) -> Request:
    """A request with an empty prompt and no grammar."""
    sampling = Sampling(**asdict(config.sampling))
    return Request([], config.max_tokens, sampling, config.seed, stop=config.stop)


def proved_rule(accept: str | AcceptRule) -> AcceptRule:
    """Records will call a user's rule lossless if it says so, so that is checked first."""
    rule = find_rule(accept)
    if not (rule.lossy or is_proved(rule)):
        check_gate(FixedGate(), [rule])
    return rule


def _constraint(options: RunOptions) -> Constraint | None:
    schema, regex = options.get("json_schema"), options.get("regex")
    if schema is None and regex is None:
        return options.get("constraint")
    if options.get("constraint") is not None:
        raise SpecdecError("Both a grammar and a constraint are given. Leave one out.")
    return Grammar(schema, regex)


def _config_of(
    arm: Arm, name: str | None, target: Target | LazyTarget, prompts: object, options: RunOptions
) -> Config:
    """The config that would make this arm. It has ??? for what only Python can give."""
    given: dict[str, Any] = as_data(options)
    sampling = {f.name: given[f.name] for f in fields(SamplingConfig) if f.name in given}
    plain = {key: given[key] for key in ("max_tokens", "seed") if key in given}
    stop = given.get("stop") or []
    needs_file = options.get("json_schema") is not None or options.get("constraint") is not None
    config = Config(
        name=name,
        target=TargetConfig(**as_data(getattr(target, "options", {}))),
        drafter=as_data(arm.drafter) or {"_target_": None},
        gate=as_data(arm.gate),
        accept={"rule": arm.accept} if isinstance(arm.accept, str) else as_data(arm.accept),
        costs=as_data(arm.costs),
        data=DataConfig(**as_data(source_of(prompts) or {"path": MISSING})),
        sampling=SamplingConfig(**sampling),
        stop=[stop] if isinstance(stop, str) else stop,
        grammar=GrammarConfig(MISSING if needs_file else None, options.get("regex")),
        batch_size=given.get("batch_size", batch_size_at(given.get("rate"))),
        **plain,
    )
    config.chat.template_kwargs = dict(options.get("template_kwargs") or {})
    config.load.rate = given.get("rate")
    check_values(config)
    return config
