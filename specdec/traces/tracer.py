"""Makes a trace: decodes plainly, and asks the drafter for a draft at every position."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median
from time import perf_counter

from specdec.costs import CostTable
from specdec.engine import Engine, Generation, Request
from specdec.gates import FixedGate
from specdec.prompts import Conversation
from specdec.prompts.rows import sequence_id
from specdec.report.replays import BY_WIDTH, LEARNS, NEAR_TIES, OTHER_FEATURES, STATIC
from specdec.runs.compare import next_prompts
from specdec.sampling import Draws, Sampler
from specdec.speculation import Drafter, DraftTree, Features, restoring, traits_of
from specdec.speculation.cursor import propose
from specdec.speculation.draft import as_floats
from specdec.speculation.forcing import TeacherForcing
from specdec.system.progress import progress_bar
from specdec.target import Target
from specdec.traces.store import Trace, TracedOutput, TraceInfo

TOGETHER = 16  # sequences
SPOT_CHECKS = 12  # anchors at which a draft is asked for again, after skips and at another width


def make_trace(
    target: Target,
    drafter: Drafter,
    conversations: Sequence[Conversation],
    request: Request,
    width: int,
    costs: CostTable,
    features: Sequence[str] = (),
) -> Trace:
    """`features` are asked of the drafter, beside its entropy."""
    drafter.attach(target)
    about = TraceInfo(
        drafter.name, drafter.cost_key, drafter.needs_continuation, width, target.takes_trees
    )
    about.model = Path(target.name).name
    about.features = sorted({"entropy", *features})
    if not _drafts_repeat(target):
        about.doubts.append(NEAR_TIES)
    if traits_of(drafter).learns:
        about.doubts.append(LEARNS)
    tracer, outputs = Tracer(target, drafter, request, about), []
    with restoring(drafter), progress_bar("Tracing", "prompts") as progress:
        for first in range(0, len(conversations), TOGETHER):
            outputs += tracer.conversations(conversations[first : first + TOGETHER])
            drafter.learn()
            progress(min(first + TOGETHER, len(conversations)), len(conversations))
    if about.asks and tracer.misreports:
        about.doubts.append(OTHER_FEATURES)
    return Trace(about, outputs, costs)


def _drafts_repeat(target: Target) -> bool:
    """Padding makes the target exact, but not every drafter."""
    return target.exact and target.kernels.native


class Tracer:
    def __init__(
        self, target: Target, drafter: Drafter, request: Request, about: TraceInfo
    ) -> None:
        self._target, self._drafter, self._about = target, drafter, about
        self._request = replace(request, logprobs=0)  # for the entropy
        taps = [*drafter.taps, "final"] if drafter.top_choices else drafter.taps  # for top choices
        self._engine = Engine(target, batch_size=TOGETHER, taps=taps)
        self._examined = False
        self._asked: dict[TeacherForcing, list[Features]] = {}  # during the latest draft
        self.misreports = False  # whether a draft's features ever differed from those at `goes_on`

    def conversations(self, group: Sequence[Conversation]) -> list[TracedOutput]:
        target, request, outputs = self._target, self._request, []
        answers: dict[Conversation, list[str]] = {conversation: [] for conversation in group}
        for turn in range(max(len(conversation.turns) for conversation in group)):
            prompts, pairs = next_prompts(answers, turn, target), []
            results = self._engine.generate(
                replace(request, prompt=prompt, sequence_id=sequence_id(c.prompt_id, turn))
                for c, prompt in prompts.items()
            )
            for (c, prompt), result in zip(prompts.items(), results, strict=True):
                max_tokens = min(request.max_tokens, target.context_length - len(prompt))
                output = TracedOutput(
                    c.prompt_id, turn, c.category, len(prompt), max_tokens, result.tokens
                )
                output.prompt, output.entropy = prompt, [entry.entropy for entry in result.logprobs]
                outputs.append(output)
                answers[c].append(result.text)
                if len(result.tokens) > 1:
                    pairs.append((result, output))
            self._draft(pairs)
        return outputs

    def _draft(self, pairs: list[tuple[Generation, TracedOutput]]) -> None:
        live, width = {self._force(*pair): pair[1] for pair in pairs}, self._about.width
        while live := {forced: output for forced, output in live.items() if forced.future}:
            drafts = self._propose(list(live), width, beams=[1] * len(live))
            self._about.branches |= any(draft.parents is not None for draft in drafts)
            for (forced, output), draft in zip(live.items(), drafts, strict=True):
                output.drafts.append(draft)
                forced.advance(1)
        if pairs and not self._examined:
            self._examined, longest = True, max(pairs, key=lambda pair: len(pair[1].tokens))
            for examine in (self._time_catch_up, self._check_widths, self._check_beam):
                with restoring(self._drafter):
                    examine(self._force(*longest), longest[1])
            self._time_rounds(longest[0].prompt_tokens[-SPOT_CHECKS:])

    def _time_rounds(self, prompt: list[int]) -> None:
        request = replace(self._request, prompt=prompt, max_tokens=2 * SPOT_CHECKS, logprobs=None)
        with restoring(self._drafter):
            engine = Engine(self._target, self._drafter, FixedGate(2))
            (result,) = engine.generate([replace(request, end_tokens=(), stop=())])
        self._about.round_ms = median([round.other_ms for round in result.rounds] or [0.0])

    def _time_catch_up(self, forced: TeacherForcing, output: TracedOutput) -> None:
        """Times the drafter's prefill: what its first draft takes beyond the fastest one."""
        seconds = []
        for _ in range(0, len(output.drafts), 3)[:SPOT_CHECKS]:
            started = perf_counter()
            self._propose([forced], min(2, self._about.width))
            seconds.append(perf_counter() - started)
            forced.advance(3)
        self._about.catch_up_ms = 1000 * (seconds[0] - min(seconds)) / output.prompt_length

    def _check_widths(self, forced: TeacherForcing, output: TracedOutput) -> None:
        """Replay takes a narrow draft to be the start of a wide one, whatever came before it."""
        differs, widths = [], cycle(range(1, self._about.width + 1))
        for wide, width in zip(output.main_paths[::2][:SPOT_CHECKS], widths, strict=False):
            (draft,) = self._propose([forced], width)
            differs.append(draft.tokens != wide.tokens[:width])
            forced.advance(2)
        allowed = 0 if _drafts_repeat(self._target) else len(differs) // 2  # for near-ties
        if sum(differs) > allowed and not traits_of(self._drafter).learns:
            self._about.doubts.append(BY_WIDTH)

    def _check_beam(self, forced: TeacherForcing, output: TracedOutput) -> None:
        if self._about.branches:
            return
        for _ in output.drafts[:SPOT_CHECKS]:
            (draft,) = self._propose([forced], self._about.width, beams=[2])
            self._about.takes_beam |= draft.parents is not None
            forced.advance(1)

    def _force(self, result: Generation, output: TracedOutput) -> TeacherForcing:
        def goes_on(features: Features) -> bool:
            self._about.asks = True
            self._asked[forced].append(
                {name: as_floats(values) for name, values in features.items()}
            )
            return True

        draws = Draws(self._request.seed, sequence_id(output.prompt_id, output.turn))
        forced = TeacherForcing(
            self._drafter,
            self._target,
            result.prompt_tokens + result.tokens,
            output.prompt_length,
            result.taps,
            sampler=Sampler(
                self._target.kernels, self._request.sampling, draws, (), output.prompt_length
            ),
            goes_on=goes_on,
            features=tuple(self._about.features),
        )
        return forced

    def _propose(
        self, forced: list[TeacherForcing], width: int, beams: Sequence[int] = ()
    ) -> list[DraftTree]:
        cursors, vocab_size = [sequence.cursor for sequence in forced], self._target.vocab_size
        self._asked = {sequence: [] for sequence in forced}
        drafts = propose(cursors, [width] * len(cursors), beams)
        trees = [c.read(draft, width, vocab_size) for c, draft in zip(cursors, drafts, strict=True)]
        is_static = any(tree.static or (tree.parents and not beams) for tree in trees)
        if is_static and STATIC not in self._about.doubts:
            self._about.doubts.insert(0, STATIC)
        # A replay calls `goes_on` with each prefix of the chain. Check that the drafter did too.
        for tree, asked in zip(trees, self._asked.values(), strict=True):
            chain = tree.main_path()
            starts = [chain.head(n).features for n in range(1, len(chain.tokens))]
            self.misreports |= not chain.is_spared and asked[: len(starts)] != starts
        return trees
