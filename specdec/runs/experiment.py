"""Times drafters against plain decoding. A finished run is skipped, and a stopped one resumed."""

import copy
import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.costs import CostTable
from specdec.engine import Engine, Request
from specdec.gates import CostGate
from specdec.kernels.cores import taking_turn
from specdec.prompts.rows import Conversation
from specdec.runs.compare import Answers, check_lengths, compare
from specdec.runs.folder import RunFolder
from specdec.runs.inputs import (
    LazyTarget,
    encoder_of,
    fingerprint,
    fitting_costs,
    kernels_of,
    loaded,
)
from specdec.runs.learned_state import LearnedState
from specdec.runs.manifest import make_manifest
from specdec.runs.writer import RunWriter
from specdec.sampling import AcceptRule, find_rule
from specdec.speculation import Drafter, Gate
from specdec.speculation.protocols import overrides
from specdec.target import Target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arm:
    """A drafter, which gets a whole run of its own in `folder`."""

    drafter: Drafter | None
    folder: Path
    # Saved as config.yaml, to tell this job from another. By default, from the call's arguments.
    options: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Outcome:
    summaries: list[dict[str, Any]]  # each arm's summary.json
    skipped: bool


def run_experiment(
    target: Target | LazyTarget,
    arms: Sequence[Arm],
    conversations: Sequence[Conversation],
    request: Request,
    *,
    gate: Gate | None = None,
    accept: str | AcceptRule = "match",
    costs: CostTable | None = None,
    batch_size: int = 1,
    skip_finished: bool = False,
) -> Outcome:
    """All the arms share one plain decoding. All that can be refused is, before the slow steps.

    Args:
        request: everything but the prompt.
        costs: by default the cached table. A resumed run keeps the one that it began with.
        skip_finished: otherwise a finished run is set aside, and measured again.
    """
    settings = _as_options(request, gate, accept, batch_size)
    given, others = costs, (gate or CostGate(), find_rule(accept), request.constraint)

    def inputs(arm: Arm, folder: RunFolder) -> dict[str, Any]:
        found = fingerprint(target, arm.drafter, conversations, folder.options, given, others)
        return found | {"grammar": None if request.constraint is None else request.constraint.name}

    with ExitStack() as stack:
        folders = [
            stack.enter_context(RunFolder(arm.folder, arm.options or _naming(arm) | settings))
            for arm in arms
        ]
        if skip_finished and all(
            folder.is_finished and folder.is_current(inputs(arm, folder))
            for folder, arm in zip(folders, arms, strict=True)
        ):
            return Outcome([folder.summary() or {} for folder in folders], skipped=True)
        check_lengths(conversations, encoder_of(target))
        stack.enter_context(taking_turn(kernels_of(target)))
        target = model = loaded(target)  # its files may have changed since a sweep loaded it

        def make_engines(table: CostTable) -> list[Engine]:
            return [
                Engine(model, arm.drafter, _own(gate), table, accept=accept, batch_size=batch_size)
                for arm in arms
            ]

        costs = fitting_costs(costs, model, [arm.drafter for arm in arms if arm.drafter])
        engines = make_engines(costs)
        writers = [
            RunWriter(folder, make_manifest(engine, conversations, costs) | inputs(arm, folder))
            for arm, folder, engine in zip(arms, folders, engines, strict=True)
        ]
        if earlier := _answered_by_all(writers):
            resumed = make_engines(CostTable.load(arms[0].folder / "costs.json"))
            kept = _learned(writers, resumed).restore(len(earlier))
            earlier, engines = dict(list(earlier.items())[:kept]), resumed if kept else engines
        if earlier:
            log.info("Resuming after %d outputs.", len(earlier))
        for writer in writers:
            writer.resume(earlier) if earlier else writer.start(costs)
        return Outcome(_measure(writers, engines, conversations, request, earlier), skipped=False)


def _own(gate: Gate | None) -> Gate | None:
    """A gate that learns must not learn from another arm's drafter."""
    return copy.deepcopy(gate) if gate and overrides(gate, Gate.state_dict) else gate


def _learned(writers: Sequence[RunWriter], engines: Sequence[Engine]) -> LearnedState:
    return LearnedState({w.folder.path: e for w, e in zip(writers, engines, strict=True)})


def _naming(arm: Arm) -> dict[str, Any]:
    return {"drafter": {"name": arm.drafter.name if arm.drafter else None}}


def _as_options(
    request: Request, gate: Gate | None, accept: str | AcceptRule, batch_size: int
) -> dict[str, Any]:
    return {
        "gate": {"name": gate.name, "width": gate.width} if gate else {},
        "accept": {"rule": accept if isinstance(accept, str) else accept.name},
        "sampling": asdict(request.sampling),
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        "stop": list(request.stops),
        "batch_size": batch_size,
    }


def _answered_by_all(writers: Sequence[RunWriter]) -> Answers:
    first, *others = (writer.answered() for writer in writers)
    return {turn: text for turn, text in first.items() if all(turn in other for other in others)}


def _measure(
    writers: Sequence[RunWriter],
    engines: Sequence[Engine],
    conversations: Sequence[Conversation],
    request: Request,
    earlier: Answers,
) -> list[dict[str, Any]]:
    learned = _learned(writers, engines)
    gc.collect()  # what an earlier job of the sweep left must not count as this one's
    mx.clear_cache()
    mx.reset_peak_memory()
    try:
        turns = compare(engines, conversations, request, earlier)
        for outputs, pairs in enumerate(turns, start=len(earlier) + 1):
            for writer, pair in zip(writers, pairs, strict=True):
                writer.add(pair)
            if pairs[0].ends_batch:
                learned.save(outputs)
    except BaseException:
        for writer in writers:
            with suppress(OSError):  # the journal has them too
                writer.write_rounds()
        raise
    for writer in writers:
        writer.write_rounds()
    summaries = [writer.finish(peak_memory_mb=mx.get_peak_memory() / 1e6) for writer in writers]
    for writer in writers:  # last, since resuming needs every arm's journal
        writer.folder.finish()
    return summaries
