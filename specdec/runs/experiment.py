"""Times set-ups against plain decoding. A finished run is skipped, and a stopped one resumed."""

import copy
import gc
import logging
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.costs import CostTable
from specdec.engine import Engine, Request
from specdec.errors import SpecdecError
from specdec.gates import CostGate
from specdec.kernels.stock.exact import ExactKernels
from specdec.prompts.rows import Conversation
from specdec.runs.compare import Answers, Setup, check_lengths, compare
from specdec.runs.explaining import explain_sample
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
from specdec.system.cores import taking_turn
from specdec.target import Target

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Arm:
    """A set-up, which gets a whole run of its own in `folder`."""

    folder: Path
    target: Target | LazyTarget
    request: Request  # everything but the prompt
    drafter: Drafter | None = None
    gate: Gate | None = None
    accept: str | AcceptRule = "match"
    costs: CostTable | None = None  # by default the cached table
    batch_size: int = 1
    rate: float | None = None  # as `Setup` has it
    # Saved as config.yaml, to tell this job from another. By default, from the fields above.
    options: Mapping[str, Any] | None = None

    def saved_options(self) -> Mapping[str, Any]:
        gate, request = self.gate, self.request
        return self.options or {
            "drafter": {"name": self.drafter.name if self.drafter else None},
            "gate": {"name": gate.name, "width": gate.width} if gate else {},
            "accept": {"rule": find_rule(self.accept).name},
            "sampling": asdict(request.sampling),
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "stop": list(request.stops),
            "batch_size": self.batch_size,
            "load": {"rate": self.rate},
        }

    def inputs(self, conversations: Sequence[Conversation], folder: RunFolder) -> dict[str, Any]:
        grammar = self.request.constraint
        others = self.gate or CostGate(), find_rule(self.accept), grammar
        found = fingerprint(
            self.target, self.drafter, conversations, folder.options, self.costs, others
        )
        return found | {"grammar": None if grammar is None else grammar.name}

    def setup(self, costs: CostTable) -> Setup:
        learns = self.gate and overrides(self.gate, Gate.state_dict)
        gate = copy.deepcopy(self.gate) if learns else self.gate  # arms must not share learning
        settings: dict[str, Any] = {"accept": self.accept, "batch_size": self.batch_size}
        engine = Engine(loaded(self.target), self.drafter, gate, costs, **settings)
        return Setup(engine, self.request, self.rate)


@dataclass(frozen=True)
class Outcome:
    summaries: list[dict[str, Any]]  # each arm's summary.json
    skipped: bool


def run_experiment(
    arms: Sequence[Arm],
    conversations: Sequence[Conversation],
    *,
    skip_finished: bool = False,
    explain: int = 0,
) -> Outcome:
    """The arms take turns on each prompt. Bad input is refused before the slow steps.

    Args:
        skip_finished: otherwise a finished run is set aside, and measured again.
        explain: how many outputs to sample for rejections.parquet.
    """
    with ExitStack() as stack:
        folders = {a: stack.enter_context(RunFolder(a.folder, a.saved_options())) for a in arms}
        if skip_finished and all(
            folder.is_finished and folder.is_current(arm.inputs(conversations, folder))
            for arm, folder in folders.items()
        ):
            return Outcome([folder.summary() or {} for folder in folders.values()], skipped=True)
        check_lengths(conversations, encoder_of(arms[0].target))
        kernels = [kernels_of(arm.target) for arm in arms]
        if any(a.rate and isinstance(k, ExactKernels) for a, k in zip(arms, kernels, strict=True)):
            raise SpecdecError("target.exact would slow plain decoding under load. Leave it out.")
        stack.enter_context(taking_turn(max(kernels, key=lambda own: own.threads).cpu_threads))

        tables, job = _cost_tables(arms), uuid.uuid4().hex
        setups, writers = [arm.setup(tables[arm]) for arm in arms], []
        for (arm, folder), setup in zip(folders.items(), setups, strict=True):
            manifest = make_manifest(setup.engine, conversations, tables[arm]) | {"job": job}
            # With the loaded target, whose files may have changed since a sweep loaded it.
            manifest |= replace(arm, target=setup.engine.target).inputs(conversations, folder)
            writers.append(RunWriter(folder, manifest, setup.engine.target.tokenizer))
        # A run under load never resumes: what is left of a group would meet a lighter load.
        if earlier := {} if any(arm.rate for arm in arms) else _answered_by_all(writers):
            resumed = [arm.setup(CostTable.load(arm.folder / "costs.json")) for arm in arms]
            kept = _learned(writers, resumed).restore(len(earlier))
            earlier, setups = dict(list(earlier.items())[:kept]), resumed if kept else setups
        if earlier:
            log.info("Resuming after %d outputs.", len(earlier))
        for arm, writer in zip(arms, writers, strict=True):
            writer.resume(earlier) if earlier else writer.start(tables[arm])
        peak_memory = _measure(writers, setups, conversations, earlier)
        explain_sample(writers, setups, conversations, explain)
        summaries = [writer.finish(peak_memory_mb=peak_memory / 1e6) for writer in writers]
        for writer in writers:  # last, since resuming needs every arm's journal
            writer.folder.finish()
        return Outcome(summaries, skipped=False)


def _cost_tables(arms: Sequence[Arm]) -> dict[Arm, CostTable]:
    """Arms with one target and one given table have their drafters measured together."""
    tables: dict[Arm, CostTable] = {}
    for arm in arms:
        if arm not in tables:
            target = loaded(arm.target)
            alike = [own for own in arms if loaded(own.target) is target and own.costs == arm.costs]
            drafters = [own.drafter for own in alike if own.drafter]
            tables |= dict.fromkeys(alike, fitting_costs(arm.costs, target, drafters))
    return tables


def _learned(writers: Sequence[RunWriter], setups: Sequence[Setup]) -> LearnedState:
    return LearnedState({w.folder.path: s.engine for w, s in zip(writers, setups, strict=True)})


def _answered_by_all(writers: Sequence[RunWriter]) -> Answers:
    first, *others = (writer.answered() for writer in writers)
    return {turn: text for turn, text in first.items() if all(turn in other for other in others)}


def _measure(
    writers: Sequence[RunWriter],
    setups: Sequence[Setup],
    conversations: Sequence[Conversation],
    earlier: Answers,
) -> int:
    """Returns the peak memory."""
    learned = _learned(writers, setups)
    gc.collect()  # what an earlier job of the sweep left must not count as this one's
    mx.clear_cache()
    mx.reset_peak_memory()
    try:
        turns = compare(setups, conversations, earlier)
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
    return mx.get_peak_memory()
