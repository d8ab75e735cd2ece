"""A round: draft, verify, accept, commit."""

from collections import abc
from typing import Any

import mlx.core as mx

from specdec.engine.outputs import Round
from specdec.engine.sequence import Sequence
from specdec.engine.stages import Accepted, Drafted, Notes, Pass, Planned, Verified, advance, live
from specdec.engine.timing import Clock
from specdec.engine.verifier import Verifier
from specdec.kernels import release_buffers
from specdec.sampling import AcceptRule
from specdec.speculation import DraftContext, Drafter, Speculator, traits_of
from specdec.speculation.speculator import NO_DRAFT, failing
from specdec.target import PrefixCache, Tap, Target

RELEASE_TOKENS = 256  # freed buffers are released after so many tokens, as in mlx-lm


class Runner:
    """`launch` builds a pass's graph, and waits only for the drafter. `finish` reads it."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        speculator: Speculator[Sequence],
        rule: AcceptRule,
        prefixes: PrefixCache | None,
        returned_taps: abc.Sequence[Tap],
    ) -> None:
        self.clock = Clock()
        self.traits = traits_of(drafter)
        self.taps = tuple(dict.fromkeys([*self.traits.taps, *returned_taps]))
        self._verifier = Verifier(target, rule, self.taps, self.traits.top_choices)
        self._drafter, self._speculator, self._prefixes = drafter, speculator, prefixes
        self._kernels = target.kernels
        self._holds_taps = bool(returned_taps) or prefixes is not None

    def launch(
        self, plans: dict[Sequence, Planned], idle: float = 0.0, ahead: bool = False
    ) -> Pass:
        """`idle` is the caller's time since the last step. A pass that is launched `ahead` of
        the previous one's `finish` takes no lap of the clock."""
        # 1. Draft, as far as the gate lets the drafter go, and fit the draft to any grammar.
        drafts = self._speculator.draft([s for s, plan in plans.items() if plan.width])
        drafted = advance(plans, lambda s, plan: Drafted.fit(s, plan, drafts.get(s, NO_DRAFT)))
        drafting = 0.0 if ahead else self.clock.lap()
        with failing(*drafted):
            # 2. Verify every sequence's rows in one pass, and judge each draft lazily.
            verified = self._verifier.verify(drafted)
            forked = self._fork(verified)
            batch = live(verified | forked)
            mx.async_eval(_work(batch))
            return Pass(batch, {sequence: {} for sequence in forked}, drafting, idle)
        return Pass({}, {}, drafting, idle)

    def finish(self, launched: Pass) -> None:
        with failing(*live(launched.batch)):
            mx.eval(_work(launched.batch))  # this is the one wait for the target
        verifying = self.clock.lap()
        # 3. Emit the accepted tokens and one more, as far as any that ends the text.
        accepted = advance(launched.batch, self._verifier.accept)
        # 4. Keep the rows that led to them, and roll the rest back.
        gate_notes = dict(launched.committed)
        for sequence, part in accepted.items():
            with failing(sequence):
                if sequence not in gate_notes:
                    gate_notes[sequence] = self._commit(sequence, part)
                self._tell_drafter(sequence, part)
        if any(map(_is_time_to_release, accepted.values())):
            release_buffers(self._kernels)
        # 5. Share the time among the sequences.
        self._record(accepted, gate_notes, launched, verifying)

    def commit_early(self, plain: Pass) -> Pass:
        """Commits a plain pass before its tokens are read, so that the next can be launched."""

        def commit(sequence: Sequence, verified: Verified) -> Notes:
            assert verified.judgement is not None
            sequence.memory.keep_path(verified.output, [0], sequence.text.tokens)
            notes = self._speculator.settle(sequence, ())
            sequence.text.expect(verified.judgement.verdict.work)
            return notes

        return Pass(plain.batch, advance(plain.batch, commit), plain.drafting, plain.idle)

    def apply_masks(self, ahead: Pass) -> Pass:
        """Judges the rows that were launched before a grammar had read their anchors."""

        def judge(sequence: Sequence, verified: Verified) -> Verified:
            if verified.judgement is None:
                drafted = Drafted.fit(sequence, verified.drafted.plan, NO_DRAFT, grows=False)
                verified = self._verifier.judge(sequence, drafted, verified.output)
                mx.async_eval(verified.work)
            return verified

        return ahead._replace(batch=ahead.batch | advance(ahead.batch, judge))

    def _fork(self, batch: dict[Sequence, Verified]) -> dict[Sequence, Verified]:
        """Commits each whole prompt that has other samples, which draw their first tokens from the
        same logits and feed no rows. Returns all the samples of those requests."""
        samples = {}
        for first, verified in batch.items():
            if first.forks and verified.drafted.plan.emits:
                with failing(first):
                    first.memory.keep_prompt(verified.output)
                    first.memory.save(self._prefixes, first.text)
                    shared = verified.drafted._replace(plan=Planned(first.cache_length, chunk=[]))
                    samples[first] = verified
                    for fork in first.fork():
                        with failing(fork):
                            samples[fork] = self._verifier.judge(fork, shared, verified.output)
        return samples

    def _commit(self, sequence: Sequence, accepted: Accepted) -> Notes:
        if accepted.drafted.plan.is_prompt:
            sequence.memory.keep_prompt(accepted.output)
            sequence.memory.save(self._prefixes, sequence.text)
            return {}
        sequence.memory.keep_path(accepted.output, accepted.path, sequence.text.tokens)
        return self._speculator.settle(sequence, accepted.emitted)

    def _tell_drafter(self, sequence: Sequence, accepted: Accepted) -> None:
        """Starts the drafter after a first token, and shows it the pass if it observes."""
        plan = accepted.drafted.plan
        starts = plan.is_prompt and plan.emits and not sequence.text.finish_reason
        if starts or (self.traits.observes and not plan.is_prompt):
            with self.clock.paused() as pause:
                if starts:
                    context = self._context(sequence)
                    sequence.memory.start_drafter(self._drafter, context, self._holds_taps)
                sequence.memory.cursor.on_verify(accepted.verification(sequence))
            sequence.times.add_drafting(pause.seconds)

    def _context(self, sequence: Sequence) -> DraftContext:
        return DraftContext(
            sequence.text.tokens,
            len(sequence.text.prompt),
            sequence.draft_sampler(),
            sequence.continuation,
            self._speculator.start(sequence, sequence.memory.cached_tokens),
            self._speculator.features,
            branching=self._speculator.branching,
            reuses_prefixes=self._prefixes is not None,
            prefix_scope=sequence.request.prefix_scope,
            choices=sequence.text.choices,
            cache=sequence.memory.cache if self.traits.reads_cache else None,
        )

    def _record(
        self,
        batch: dict[Sequence, Accepted],
        gate_notes: dict[Sequence, Notes],
        launched: Pass,
        verifying: float,
    ) -> None:
        """Records the rounds, so that the sequences' times add up to the wall clock's.

        A step in flight hides the caller's idle time in `verifying`, so that time counts in every
        round alike: a slow caller must not favour a drafter over plain decoding.
        """
        verified_at = self.clock.last
        other = self.clock.lap()
        total_rows = sum(part.drafted.row_count for part in batch.values())
        decoding = sum(not part.drafted.plan.is_prompt for part in batch.values())
        for sequence, part in batch.items():
            plan, times = part.drafted.plan, sequence.times
            rows = part.drafted.row_count
            share = rows / max(total_rows, 1)
            if plan.is_prompt:
                drafting = 0.0 if decoding else launched.drafting
                times.add_prefill(share * (verifying + other + drafting))
                if plan.emits:
                    times.note_first_token(verified_at)
                continue
            round = Round(
                width=plan.width,
                drafted=part.drafted.draft.depth,
                rows=rows,
                accepted=len(part.nodes),
                emitted=len(part.emitted),
                context=plan.cache_length,
                draft_ms=1000 * (launched.drafting / decoding + times.drafter_seconds),
                verify_ms=1000 * verifying * share,
                other_ms=1000 * (other * share + launched.idle / decoding),
                notes=part.notes | gate_notes.get(sequence, {}),
                rejected=part.rejected,
                confidences=part.confidences,
            )
            times.add_round(round)


def _work(batch: dict[Sequence, Verified]) -> list[Any]:
    """All that must be evaluated. A prompt's earlier chunks leave nothing but their cache."""
    caches = [s.memory.cache.state for s, part in batch.items() if part.drafted.plan.is_prompt]
    return [part.work for part in batch.values()] + caches


def _is_time_to_release(accepted: Accepted) -> bool:
    plan = accepted.drafted.plan
    since_release = plan.cache_length % RELEASE_TOKENS + len(accepted.emitted)
    return plan.is_prompt or since_release >= RELEASE_TOKENS
