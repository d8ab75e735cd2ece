"""Times arms against plain decoding. A finished run is skipped, and a stopped one resumed."""

import copy
import gc
import logging
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, Unpack

import mlx.core as mx

from specdec.analysis.records import read_runs
from specdec.costs import CostTable
from specdec.engine import Engine
from specdec.errors import SpecdecError, check_integer
from specdec.kernels.stock.exact import ExactKernels
from specdec.options.config import check_shared
from specdec.options.schema import FIELDS
from specdec.prompts.reading import as_conversations
from specdec.prompts.rows import Conversation
from specdec.report.records import Records
from specdec.runs.arms import Arm, PlannedArm, RunOptions, plan_arm
from specdec.runs.compare import Answers, LiveArm, check_lengths, compare
from specdec.runs.explaining import describe_tokens, explain_sample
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
from specdec.sampling.rules import is_proved
from specdec.speculation import gate_traits_of, restoring, traits_of
from specdec.store.job import hold
from specdec.store.kinds import COSTS, TOKENS
from specdec.system.cores import usable_cpus
from specdec.target import Target
from specdec.training.online import save_learned

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Experiment(Records):
    skipped: bool  # whether every arm had finished before


def run_experiment(
    target: Target | LazyTarget,
    prompts: Iterable[Any],
    arms: Mapping[str, Arm] | Sequence[Arm],
    output_dir: str | os.PathLike[str],
    *,
    skip_finished: bool = False,
    explain: int = FIELDS["explain"].default,
    record_tokens: bool = False,
    **options: Unpack[RunOptions],
) -> Experiment:
    """Times each arm against plain decoding, and returns the records as `load_runs` would.

    The arms take turns on each prompt. Each writes a whole run to a numbered folder in
    `output_dir`, and the same call resumes a run that was stopped. Drafters and gates keep nothing
    that they learn here.

    Args:
        prompts: what `read_prompts` gives, or a list of texts or chats.
        arms: by their names in tables, or as a list.
        skip_finished: otherwise a finished run is set aside, and measured again.
        explain: how many outputs to look for the causes of rejections in.
        record_tokens: also keeps each token's draft, confidence and entropy, as `records.tokens`.
        options: `max_tokens` (128 by default), `batch_size` and the others of `RunOptions`.
    """
    check_integer("explain", explain, 0)
    if not isinstance(arms, Mapping | Sequence) or not arms:
        raise SpecdecError('Give the arms by their names, as in {"Lookup": specdec.Arm(drafter)}.')
    names = map(str, arms) if isinstance(arms, Mapping) else [None] * len(arms)
    given = arms.values() if isinstance(arms, Mapping) else arms
    root, places = Path(output_dir).expanduser(), {}
    for number, (name, arm) in enumerate(zip(names, given, strict=True)):
        planned = plan_arm(arm, name, target, prompts, options)
        places[planned] = root / (str(number) if arm.folder is None else arm.folder)
    first, *_ = places
    conversations = as_conversations(prompts, first.config.chat.template_kwargs)
    _check_arms(list(places))
    check_lengths(conversations, encoder_of(first.target))
    folders = {arm: RunFolder(place, arm.saved_options()) for arm, place in places.items()}

    kernels = max((kernels_of(arm.target) for arm in folders), key=lambda kernels: kernels.threads)
    with hold(*folders.values(), threads=kernels.cpu_threads):
        skipped = skip_finished and all(
            folder.is_finished
            and (not record_tokens or (folder.path / TOKENS).exists())
            and folder.is_current(_inputs(arm, arm.target, conversations, folder))
            for arm, folder in folders.items()
        )
        if not skipped:
            _run(folders, conversations, explain, record_tokens)
        runs = read_runs(root, outputs=True, places=[folder.path for folder in folders.values()])
    return Experiment(**vars(runs), skipped=skipped)


def _check_arms(arms: Sequence[PlannedArm]) -> None:
    check_shared([arm.config for arm in arms])
    for arm in arms:
        if arm.config.load.rate and isinstance(kernels_of(arm.target), ExactKernels):
            raise SpecdecError("target.exact would slow plain decoding under load. Leave it out.")
    if len({kernels_of(arm.target).threads > usable_cpus() for arm in arms}) > 1:
        raise SpecdecError(
            f"An arm has more threads than the {usable_cpus()} usable CPUs, so it cannot be "
            "compared with the others. Lower its target.threads."
        )
    for one, other in combinations(arms, 2):
        if one.drafter is None or one.drafter is not other.drafter:
            continue
        if traits_of(one.drafter).has_state or one.target is not other.target:
            raise SpecdecError(
                f"Two arms share one {type(one.drafter).__name__}, so each would change the "
                "other's drafts. Make one for each arm."
            )


def _inputs(
    arm: PlannedArm,
    target: Target | LazyTarget,
    conversations: Sequence[Conversation],
    folder: RunFolder,
) -> dict[str, Any]:
    grammar = arm.request.constraint
    others = arm.gate, arm.rule, grammar
    found = fingerprint(target, arm.drafter, conversations, folder.options, arm.costs, others)
    return found | {"grammar": None if grammar is None else grammar.name}


def _run(
    folders: Mapping[PlannedArm, RunFolder],
    conversations: Sequence[Conversation],
    explain: int,
    record_tokens: bool,
) -> None:
    tables, job = _cost_tables(list(folders)), uuid.uuid4().hex
    arms, writers = [_start(arm, tables[arm]) for arm in folders], []
    for (planned, folder), arm in zip(folders.items(), arms, strict=True):
        manifest = make_manifest(arm.engine, conversations, tables[planned]) | {"job": job}
        # The loaded target counts, since its files may have changed since a sweep loaded it.
        manifest |= _inputs(planned, arm.engine.target, conversations, folder)
        writers.append(RunWriter(folder, manifest, arm.engine.target.tokenizer))

    with restoring(*(arm.drafter for arm in folders)):
        # A run under load never resumes: what is left of a group would meet a lighter load.
        earlier = {} if any(arm.rate for arm in arms) else _answered_by_all(writers)
        if earlier:
            resumed = [_start(arm, CostTable.load(f.path / COSTS)) for arm, f in folders.items()]
            kept = _learned(writers, resumed).restore(len(earlier))
            earlier = dict(list(earlier.items())[:kept])
        if earlier:
            log.info("Resuming after %d outputs.", len(earlier))
            arms = resumed
        for planned, writer in zip(folders, writers, strict=True):
            if earlier:
                writer.resume(earlier)
            else:
                writer.start(tables[planned])
            writer.write_prompts(conversations)
        peak_memory = _measure(writers, arms, conversations, earlier)
        for arm, folder in zip(arms, folders.values(), strict=True):
            save_learned(arm.engine.drafter, folder.path)
        explain_sample(writers, arms, conversations, explain)
        if record_tokens:
            describe_tokens(writers, arms, conversations)
    for planned, writer in zip(folders, writers, strict=True):
        writer.finish(is_proved(planned.rule), peak_memory_mb=peak_memory / 1e6)
    for folder in folders.values():  # last, since resuming needs every arm's journal
        folder.finish()


def _start(arm: PlannedArm, costs: CostTable) -> LiveArm:
    learns = gate_traits_of(arm.gate).learns
    gate = copy.deepcopy(arm.gate) if learns else arm.gate  # arms must not share learning
    target, batch_size = loaded(arm.target), arm.config.batch_size
    engine = Engine(target, arm.drafter, gate, costs, accept=arm.rule, batch_size=batch_size)
    return LiveArm(engine, arm.request, arm.config.load.rate)


def _cost_tables(arms: Sequence[PlannedArm]) -> dict[PlannedArm, CostTable]:
    """Arms with one target and one given table have their drafters measured together."""
    tables: dict[PlannedArm, CostTable] = {}
    for arm in arms:
        if arm not in tables:
            target = loaded(arm.target)
            target.check_timed()
            alike = [a for a in arms if loaded(a.target) is target and a.costs == arm.costs]
            drafters = [other.drafter for other in alike if other.drafter]
            tables |= dict.fromkeys(alike, fitting_costs(arm.costs, target, drafters))
    return tables


def _learned(writers: Sequence[RunWriter], arms: Sequence[LiveArm]) -> LearnedState:
    return LearnedState({w.folder.path: arm.engine for w, arm in zip(writers, arms, strict=True)})


def _answered_by_all(writers: Sequence[RunWriter]) -> Answers:
    first, *others = (writer.answered() for writer in writers)
    return {turn: text for turn, text in first.items() if all(turn in other for other in others)}


def _measure(
    writers: Sequence[RunWriter],
    arms: Sequence[LiveArm],
    conversations: Sequence[Conversation],
    earlier: Answers,
) -> int:
    """Returns the peak memory."""
    learned = _learned(writers, arms)
    gc.collect()  # what an earlier job of the sweep left must not count as this one's
    mx.clear_cache()
    mx.reset_peak_memory()
    try:
        turns = compare(arms, conversations, earlier)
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
