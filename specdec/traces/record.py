"""Records a trace in a folder, unless the folder holds it already."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from specdec.errors import SpecdecError, check_integer
from specdec.prompts.reading import as_conversations
from specdec.report.replays import TRACED_WIDTH
from specdec.runs.arms import Arm, PlannedArm, RunOptions, plan_arm
from specdec.runs.compare import check_lengths
from specdec.runs.inputs import (
    LazyTarget,
    encoder_of,
    fingerprint,
    fitting_costs,
    kernels_of,
    loaded,
)
from specdec.speculation import Drafter
from specdec.store.job import hold
from specdec.target import Target
from specdec.traces.folder import TraceFolder
from specdec.traces.store import Trace, load_trace
from specdec.traces.tracer import make_trace

NO_GRAMMAR = "A grammar changes each draft, so it cannot be replayed. Use `run`."


def record_trace(
    target: Target | LazyTarget,
    prompts: Iterable[Any],
    drafter: Drafter | Arm,
    output_dir: str | os.PathLike[str],
    *,
    skip_finished: bool = False,
    **options: Unpack[RunOptions],
) -> Trace:
    """Records what the drafter would propose at every position of the target's answers.

    Args:
        drafter: or an `Arm`, whose gate may need deeper drafts than 8, or other features.
        skip_finished: otherwise a folder that holds a trace is refused.
        prompts, options: as `run_experiment` has them.
    """
    given = drafter if isinstance(drafter, Arm) else Arm(drafter)
    arm = plan_arm(given, None, target, prompts, options)
    drafter, features = _traced_drafter(arm), list(arm.gate.needs_features)
    width = max(TRACED_WIDTH, arm.gate.width)
    conversations = as_conversations(prompts, arm.config.chat.template_kwargs)
    check_lengths(conversations, encoder_of(arm.target))

    folder = TraceFolder(Path(output_dir).expanduser(), arm.saved_options())
    with hold(folder, threads=kernels_of(arm.target).cpu_threads):
        if folder.is_finished and not skip_finished:
            raise SpecdecError(f"{folder.path} holds a trace already. Choose another output_dir.")
        inputs = fingerprint(arm.target, drafter, conversations, folder.options, arm.costs)
        inputs |= {"width": width, "features": features}  # all that the gate decides
        if folder.is_current(inputs):
            return replace(load_trace(folder.path), skipped=True)
        target = loaded(arm.target)
        costs = fitting_costs(arm.costs, target, [drafter])
        costs.prices(drafter.cost_key)  # refuses a table that lacks it, before the long part
        trace = make_trace(target, drafter, conversations, arm.request, width, costs, features)
        # The target's files may have changed since a sweep loaded it.
        folder.start(inputs | {"model_revision": target.revision, "model_digest": target.digest})
        trace.save(folder.path)
        folder.finish()
    return trace


def _traced_drafter(arm: PlannedArm) -> Drafter:
    """Refuses an arm that no replay could reproduce."""
    if arm.request.constraint is not None:
        raise SpecdecError(NO_GRAMMAR)
    if arm.drafter is None or arm.config.also:
        raise SpecdecError("A trace is of one drafter. Choose it with drafter=, and sweep with -m.")
    if arm.rule.compares_probs(greedy=not arm.request.sampling.temperature):
        raise SpecdecError(
            f"Under accept={arm.rule.name} the text depends on the gate, so it cannot be "
            "replayed. Use accept=match."
        )
    if arm.costs and arm.costs.kind != "measured":
        raise SpecdecError("A trace keeps this machine's costs. Give costs= to `specdec replay`.")
    check_integer("max_tokens", arm.request.max_tokens, 2)
    return arm.drafter
