"""From a batch's drafts to the tokens that stand: the target's pass, and the acceptance rule."""

from collections import abc
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx

from specdec.engine.logprobs import LogprobReader
from specdec.engine.sequence import Sequence
from specdec.engine.stages import Accepted, Drafted, Judgement, Verified
from specdec.errors import SpecdecError
from specdec.sampling import AcceptRule
from specdec.sampling.verdicts import MatchVerdict, RuleVerdict, Verdict
from specdec.speculation import DraftTree
from specdec.speculation.speculator import failing
from specdec.target import Output, Rows, Tap, Target


class Verifier:
    """`verify` only builds a graph. `accept` reads it, once its work has been evaluated."""

    def __init__(
        self, target: Target, rule: AcceptRule, taps: abc.Sequence[Tap], top_choices: int
    ) -> None:
        self._target, self._rule, self._taps, self._top_choices = target, rule, taps, top_choices

    def verify(self, batch: dict[Sequence, Drafted]) -> dict[Sequence, Verified]:
        """Runs every sequence's rows in one pass."""
        rows = [drafted.rows(sequence) for sequence, drafted in batch.items()]
        outputs = self._target.forward(rows, self._taps) if rows else []
        verified = {}
        for (sequence, drafted), output in zip(batch.items(), outputs, strict=True):
            with failing(sequence):
                verified[sequence] = self.judge(sequence, drafted, output)
        return verified

    def judge(self, sequence: Sequence, drafted: Drafted, output: Output) -> Verified:
        """Builds all that is to be read from a sequence's output."""
        plan, request, kernels = drafted.plan, sequence.request, self._target.kernels
        work: list[Any] = [output.taps]
        prompt_logprobs = logprobs = choices = None
        if plan.chunk and request.prompt_logprobs is not None:
            prompt_logprobs = LogprobReader(kernels, output.logits, request.prompt_logprobs)
            work.append(prompt_logprobs.work)
            # Only the prompt's last row gives a token.
            output = replace(output, logits=output.logits[len(plan.chunk) - plan.emits :])
        if not plan.emits:
            return Verified(drafted, output, prompt_logprobs, None, work)
        if sequence.text.constraint is not None and drafted.masked is None:
            return Verified(drafted, output, None, None, [*work, output.logits])

        logits = output.logits
        if drafted.fed is not drafted.draft:
            logits = logits[: 1 + len(drafted.draft.tokens)]  # scratch rows give no token
        if request.logprobs is not None:
            logprobs = LogprobReader(kernels, logits, request.logprobs)
            work.append(logprobs.work)
        if self._top_choices:
            choices = kernels.top_k(logits, min(self._top_choices, logits.shape[1]))
        verdict = self._verdict(sequence, drafted, logits)
        overflowed = kernels.overflowed(logits)
        work += [verdict.work, overflowed, choices]
        judgement = Judgement(verdict, overflowed, logprobs, choices)
        return Verified(drafted, output, prompt_logprobs, judgement, work)

    def accept(self, sequence: Sequence, verified: Verified) -> Accepted:
        """Emits the accepted tokens and one more, as far as any that ends the text."""
        text = sequence.text
        drafted, output, prompt_logprobs, judgement, _ = verified
        if prompt_logprobs is not None:
            following = text.prompt[drafted.plan.cache_length + 1 :][: drafted.row_count]
            text.score_prompt(map(prompt_logprobs.read, range(len(following)), following))
        if judgement is None:
            return Accepted(drafted, output, [], [], [], {})

        tokens: abc.Iterable[int] = judgement.verdict
        if any(cast(list[bool], judgement.overflowed.tolist())):
            if drafted.fed.tokens and not (self._target.exact and self._target.network.tuned):
                drafted, output, _, judgement, _ = self._verify_apart(sequence, drafted)
                assert judgement is not None
            tokens = self._before_overflow(sequence, drafted.draft, judgement)
        emitted = text.emit(tokens)
        nodes = drafted.draft.path(emitted)
        path = [0] + [node + 1 for node in nodes[: len(emitted) - 1]]

        notes, forced = judgement.verdict.notes, []
        if drafted.masked is not None:
            forced = [place for place, node in enumerate(nodes) if drafted.masked.forced[node]]
            hit_forbidden = len(emitted) > len(nodes) and path[-1] in drafted.masked.forbidden
            notes = notes | {"forced": len(forced), "forbidden": int(hit_forbidden)}
        if drafted.fed is not drafted.draft:
            notes = notes | {"scratch": len(drafted.fed.tokens) - len(drafted.draft.tokens)}
        logprobs, choices = [], []
        if judgement.logprobs is not None:
            logprobs = list(map(judgement.logprobs.read, path, emitted))
        if judgement.choices is not None:
            best = cast(list[list[int]], judgement.choices.tolist())
            choices = [sorted(best[row]) for row in path]
        text.annotate(logprobs, choices, forced)
        return Accepted(drafted, output, emitted, nodes, path, notes)

    def _verdict(self, sequence: Sequence, drafted: Drafted, logits: mx.array) -> Verdict:
        _, draft, masked, _ = drafted
        sampler, text = sequence.sampler, sequence.text
        if masked is not None:
            logits = mx.where(mx.array(masked.masks), logits, -mx.inf)
        if sequence.compares_probs and draft.tokens:  # with no draft, all rules agree
            return RuleVerdict(
                self._rule, sampler, logits, text.tokens, draft.tokens, draft.parents, draft.probs
            )
        return MatchVerdict(sampler, logits, text.tokens, draft.tokens, draft.parents, text.unread)

    def _verify_apart(self, sequence: Sequence, drafted: Drafted) -> Verified:
        """Verifies the draft's main path again, a row at a time. MLX's attention weighs a masked
        row by 0, so its NaN spreads to the others. Dropping the draft would bias a sampling rule.
        """
        cache = sequence.memory.cache
        cache.rollback()
        if drafted.fed.parents:
            chain = replace(drafted.draft.main_path(), scratch=None)
            drafted = Drafted.fit(sequence, drafted.plan, chain)
        tokens = [sequence.text.tokens[-1], *drafted.draft.tokens]
        steps = [self._target.forward([Rows(cache, [token])], self._taps)[0] for token in tokens]
        logits = mx.concatenate([step.logits for step in steps])
        taps = {tap: mx.concatenate([step.taps[tap] for step in steps]) for tap in self._taps}
        return self.judge(sequence, drafted, Output(logits, taps))

    def _before_overflow(
        self, sequence: Sequence, draft: DraftTree, judgement: Judgement
    ) -> abc.Iterator[int]:
        """The verdict's tokens, as far as one whose own row has overflowed. That token is the next
        round's anchor, so the sequence ends just where plain decoding would."""
        if judgement.overflowed[0]:
            place = len(sequence.text.tokens) - len(sequence.text.prompt) + 1
            cache_advice = ", and no target.kv_bits" if self._target.kv_bits else ""
            raise SpecdecError(
                f"{self._target.name} gives logits that are not numbers for token {place} of the "
                "answer: an activation overflowed, or was too large for the cache. "
                f"Check its weights, or try target.weights=f32{cache_advice}."
            )
        tokens = []
        for token in judgement.verdict:
            yield token
            tokens.append(token)
            nodes = draft.path(tokens)
            if len(nodes) == len(tokens) and judgement.overflowed[nodes[-1] + 1]:
                return
