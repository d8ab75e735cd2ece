"""Makes a trace: decodes plainly, and asks the drafter for a draft at every position."""

from collections.abc import Sequence
from time import perf_counter

import mlx.core as mx

from specdec.costs import CostTable
from specdec.engine import Draft, Drafter, Features, Request
from specdec.engine.drafter import read_draft
from specdec.engine.proposal import Proposal
from specdec.engine.text import TextStream
from specdec.learned.batch import Example
from specdec.progress import progress_bar
from specdec.runs import Conversation
from specdec.runs.compare import next_prompts
from specdec.runs.prompt_rows import sequence_id
from specdec.sampling import Draws, Sampler
from specdec.target import Target
from specdec.traces.store import About, Output, Trace
from specdec.training.answers import answer_groups
from specdec.training.rehearsal import Rehearsal

TOGETHER = 16  # sequences
SPOT_CHECKS = 12  # anchors at which a draft is asked for again, after skips and at another width


def record_trace(
    target: Target,
    drafter: Drafter,
    conversations: Sequence[Conversation],
    request: Request,
    width: int,
    costs: CostTable,
) -> Trace:
    drafter.attach(target)
    about = About(
        drafter.name, drafter.cost_key, drafter.needs_continuation, width, target.takes_trees
    )
    if not target.exact:
        about.doubts.append("on these kernels a pass's width can flip a near-tie")
    tracer, outputs = Tracer(target, drafter, request, about), []
    with progress_bar("Tracing", "prompts") as progress:
        for first in range(0, len(conversations), TOGETHER):
            outputs += tracer.conversations(conversations[first : first + TOGETHER])
            progress(min(first + TOGETHER, len(conversations)), len(conversations))
    return Trace(about, outputs, costs)


class Tracer:
    def __init__(self, target: Target, drafter: Drafter, request: Request, about: About) -> None:
        self._target, self._drafter, self._request, self._about = target, drafter, request, about
        self._examined, self._asked = False, list[Features]()

    def conversations(self, group: Sequence[Conversation]) -> list[Output]:
        target, request, outputs = self._target, self._request, list[Output]()
        answers: dict[Conversation, list[str]] = {conversation: [] for conversation in group}
        for turn in range(max(len(conversation.turns) for conversation in group)):
            going = next_prompts(answers, turn, target).items()
            labelled = [("", prompt) for _, prompt in going]
            ids = [sequence_id(c.prompt_id, turn) for c, _ in going]
            (examples,) = answer_groups(
                target, [labelled], self._drafter.taps, request, TOGETHER, ids
            )
            for (c, prompt), example in zip(going, examples, strict=True):
                tokens = list(example.tokens[len(prompt) :])
                most = min(request.max_tokens, target.context_length - len(prompt))
                outputs.append(Output(c.prompt_id, turn, c.category, len(prompt), most, tokens))
                answers[c].append(self._text(prompt, tokens))
            self._draft(examples, outputs[len(outputs) - len(going) :])
        return outputs

    def _text(self, prompt: list[int], tokens: list[int]) -> str:
        stream = TextStream(self._target.tokenizer, prompt, self._request.stop)
        for token in tokens[: -1 if tokens[-1] in self._target.end_tokens else None]:
            stream.add(token)
        stream.finish()
        return stream.text

    def _draft(self, examples: list[Example], outputs: list[Output]) -> None:
        pairs = [(e, o) for e, o in zip(examples, outputs, strict=True) if len(o.tokens) > 1]
        live = [(self._rehearse(example, output), output) for example, output in pairs]
        while live := [(rehearsal, output) for rehearsal, output in live if rehearsal.future]:
            drafts = self._propose([rehearsal for rehearsal, _ in live], self._about.width)
            for (rehearsal, output), draft in zip(live, drafts, strict=True):
                output.drafts.append(draft)
                rehearsal.advance(1)
        if pairs and not self._examined:
            self._examine(*max(pairs, key=lambda pair: len(pair[1].tokens)))

    def _examine(self, example: Example, output: Output) -> None:
        """Replay takes a narrow draft to be the start of a wide one, whatever came before it. This
        tries that on one output, and times the drafter's catching up."""
        self._examined, rehearsal, seconds = True, self._rehearse(example, output), []
        for anchor in range(0, len(output.drafts), 3)[:SPOT_CHECKS]:
            started, width = perf_counter(), min(2, self._about.width)
            state, self._asked = rehearsal.catch_up(), []
            (draft,) = self._read(self._drafter.propose_batch([state], [width]), width)
            seconds.append(perf_counter() - started)
            if draft.tokens != output.drafts[anchor].spine().tokens[:width] and self._target.exact:
                self._about.doubts.append("the drafter's tokens depend on the width or on skips")
                break
            asks = self._about.asks and len(draft.tokens) > 1
            if asks and self._asked != [draft.head(1).features]:
                self._about.doubts.append("the drafter stops by other features than it reports")
                break
            rehearsal.advance(3)
        self._about.catch_up_ms = 1000 * (seconds[0] - min(seconds)) / output.prompt_length

    def _rehearse(self, example: Example, output: Output) -> Rehearsal:
        def goes_on(features: Features) -> bool:
            self._about.asks, self._asked = True, [features]
            return True

        draws = Draws(self._request.seed, sequence_id(output.prompt_id, output.turn))
        sampler = Sampler(self._target.kernels, self._request.sampling, draws)
        return Rehearsal(self._drafter, self._target, example, sampler, goes_on)

    def _propose(self, rehearsals: list[Rehearsal], width: int) -> list[Proposal]:
        states, count = [rehearsal.catch_up() for rehearsal in rehearsals], len(rehearsals)
        drafts = self._drafter.propose_trees(states, [width] * count, [1] * count)
        self._about.branches |= any(draft.parents is not None for draft in drafts)
        return self._read(drafts, width)

    def _read(self, drafts: list[Draft], width: int) -> list[Proposal]:
        mx.eval([(draft.tokens, dict(draft.features)) for draft in drafts])
        return [read_draft(draft, width, self._target.vocab_size) for draft in drafts]
