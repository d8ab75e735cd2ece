"""Makes a trace: decodes plainly, and asks the drafter for a draft at every position."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

from specdec.costs import CostTable
from specdec.engine import Engine, Generation, Request
from specdec.errors import SpecdecError
from specdec.progress import progress_bar
from specdec.runs import Conversation
from specdec.runs.compare import next_prompts
from specdec.runs.prompt_rows import sequence_id
from specdec.sampling import Draws, Sampler
from specdec.speculation import Drafter, DraftTree, Features, restoring
from specdec.speculation.cursor import propose
from specdec.speculation.forcing import TeacherForcing
from specdec.target import Target
from specdec.traces.store import Trace, TracedOutput, TraceInfo

TOGETHER = 16  # sequences
SPOT_CHECKS = 12  # anchors at which a draft is asked for again, after skips and at another width


def record_trace(
    target: Target,
    drafter: Drafter,
    conversations: Sequence[Conversation],
    request: Request,
    width: int,
    costs: CostTable,
    features: Sequence[str] = (),
) -> Trace:
    """`features` are asked of the drafter, beside its entropy."""
    check_traceable(request)
    drafter.attach(target)
    about = TraceInfo(
        drafter.name, drafter.cost_key, drafter.needs_continuation, width, target.takes_trees
    )
    about.features = sorted({"entropy", *features})
    if not target.exact:
        about.doubts.append("on these kernels a pass's width can flip a near-tie")
    if drafter.learns_online:
        about.doubts.append("the drafter learns from its passes, which depend on the gate")
    tracer, outputs = Tracer(target, drafter, request, about), []
    with restoring(drafter), progress_bar("Tracing", "prompts") as progress:
        for first in range(0, len(conversations), TOGETHER):
            outputs += tracer.conversations(conversations[first : first + TOGETHER])
            progress(min(first + TOGETHER, len(conversations)), len(conversations))
    return Trace(about, outputs, costs)


def check_traceable(request: Request) -> None:
    if request.constraint is not None:
        raise SpecdecError("A grammar changes each draft, so it cannot be replayed. Use `run`.")


class Tracer:
    def __init__(
        self, target: Target, drafter: Drafter, request: Request, about: TraceInfo
    ) -> None:
        self._target, self._drafter, self._about = target, drafter, about
        self._request = replace(request, logprobs=0)  # for the entropy
        self._engine = Engine(target, batch_size=TOGETHER, taps=drafter.taps)
        self._examined, self._asked = False, list[Features]()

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
                most = min(request.max_tokens, target.context_length - len(prompt))
                output = TracedOutput(
                    c.prompt_id, turn, c.category, len(prompt), most, result.tokens
                )
                output.prompt, output.entropy = prompt, [own.entropy for own in result.logprobs]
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
            with restoring(self._drafter):
                self._examine(*max(pairs, key=lambda pair: len(pair[1].tokens)))

    def _examine(self, result: Generation, output: TracedOutput) -> None:
        """Replay takes a narrow draft to be the start of a wide one, whatever came before it. This
        tries that on one output, and times the drafter's catching up."""
        self._examined, forced, seconds = True, self._force(result, output), []
        must_repeat = self._target.exact and not self._drafter.learns_online
        for anchor in range(0, len(output.drafts), 3)[:SPOT_CHECKS]:
            started, width, self._asked = perf_counter(), min(2, self._about.width), []
            (draft,) = self._propose([forced], width)
            seconds.append(perf_counter() - started)
            if must_repeat and draft.tokens != output.drafts[anchor].main_path().tokens[:width]:
                self._about.doubts.append("the drafter's tokens depend on the width or on skips")
                break
            asks = self._about.asks and len(draft.tokens) > 1
            if asks and self._asked != [draft.head(1).features]:
                self._about.doubts.append("the drafter stops by other features than it reports")
                break
            forced.advance(3)
        self._about.catch_up_ms = 1000 * (seconds[0] - min(seconds)) / output.prompt_length

    def _force(self, result: Generation, output: TracedOutput) -> TeacherForcing:
        def goes_on(features: Features) -> bool:
            self._about.asks, self._asked = True, [features]
            return True

        draws = Draws(self._request.seed, sequence_id(output.prompt_id, output.turn))
        return TeacherForcing(
            self._drafter,
            self._target,
            result.prompt_tokens + result.tokens,
            output.prompt_length,
            result.taps,
            sampler=Sampler(self._target.kernels, self._request.sampling, draws),
            goes_on=goes_on,
            features=tuple(self._about.features),
        )

    def _propose(
        self, forced: list[TeacherForcing], width: int, beams: Sequence[int] = ()
    ) -> list[DraftTree]:
        cursors, vocab_size = [own.cursor for own in forced], self._target.vocab_size
        drafts = propose(cursors, [width] * len(cursors), beams)
        return [c.read(draft, width, vocab_size) for c, draft in zip(cursors, drafts, strict=True)]
