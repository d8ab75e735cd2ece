"""A round: draft, verify, accept, commit."""

from collections import abc
from dataclasses import replace
from typing import cast

import mlx.core as mx

from specdec.engine.batch import Pass, ScheduledRows, live
from specdec.engine.logprobs import LogprobReader
from specdec.engine.overflow import tokens_before_overflow
from specdec.engine.sequence import Sequence
from specdec.engine.timing import Clock, share_time
from specdec.kernels import release_buffers
from specdec.sampling import AcceptRule
from specdec.sampling.verdicts import MatchVerdict, RuleVerdict
from specdec.speculation import DraftContext, DraftCursor, Drafter, Speculator
from specdec.speculation.cursor import join_taps
from specdec.speculation.speculator import failing
from specdec.target import PrefixCache, Tap, Target

RELEASE_TOKENS = 256  # between two releases of freed buffers, as in mlx-lm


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
        self.target, self.speculator, self.prefixes = target, speculator, prefixes
        self.returned_taps, self.clock = returned_taps, Clock()
        self.taps = tuple(dict.fromkeys([*drafter.taps, *returned_taps]))
        self._drafter, self._rule = drafter, rule
        # Such a drafter reads each pass, and would wait for one that was queued ahead.
        self.observes = drafter.observes
        self._holds_taps = bool(returned_taps) or prefixes is not None

    def launch(self, batch: list[ScheduledRows], idle: float = 0.0, ahead: bool = False) -> Pass:
        """`idle` is the caller's time since the last step. A pass that is launched `ahead` of
        the previous one's `finish` takes no lap of the clock."""
        # 1. Draft, as far as the gate lets the drafter go, and fit the draft to any grammar.
        drafts = self.speculator.draft([rows.sequence for rows in batch if rows.width])
        for rows in batch:
            with failing(rows.sequence):
                rows.add_draft(drafts.get(rows.sequence))
        drafting, batch = 0.0 if ahead else self.clock.lap(), live(batch)
        with failing(*(rows.sequence for rows in batch)):
            # 2. Verify every sequence's rows in one pass.
            inputs = [rows.for_pass() for rows in batch]
            outputs = self.target.forward(inputs, self.taps) if inputs else []
            for rows, output in zip(batch, outputs, strict=True):
                rows.output = output
                if rows.is_prompt and rows.sequence.scores_prompt:
                    self._score_prompt(rows)
            batch += [fork for rows in batch if rows.ends_prompt for fork in self._fork(rows)]
            # 3. Judge each draft by the acceptance rule, lazily.
            for rows in batch:
                with failing(rows.sequence):
                    self._judge(rows)
            mx.async_eval([rows.work for rows in live(batch)])
        return Pass(live(batch), drafting, idle)

    def finish(self, done: Pass) -> None:
        with failing(*(rows.sequence for rows in live(done.batch))):
            mx.eval([rows.work for rows in done.batch])  # the one wait for the target
        verifying, batch = self.clock.lap(), live(done.batch)
        for rows in batch:
            with failing(rows.sequence):
                # 4. Emit the accepted tokens and one more, as far as any that ends the text.
                self._emit(rows)
                # 5. Keep the rows that led to them, and roll the rest back.
                self._commit(rows)
                self._tell_drafter(rows)
        if any(rows.is_prompt or _passes_mark(rows) for rows in batch):
            release_buffers(self.target.kernels)
        share_time(batch, done.drafting, verifying, self.clock.lap(), done.idle)

    def commit_early(self, plain: Pass) -> None:
        """Commits a plain pass before its tokens are read, so that the next can be launched."""
        for rows in plain.batch:
            with failing(rows.sequence):
                self._commit(rows)
                rows.sequence.unread = rows.verdict.work
                rows.sequence.last_logits = rows.output.logits, 0

    def _score_prompt(self, rows: ScheduledRows) -> None:
        """Takes the prompt's logprobs, then drops all logits but those of its last token."""
        logits, top = rows.output.logits, rows.sequence.request.prompt_logprobs or 0
        rows.prompt_logprobs = LogprobReader(self.target.kernels, logits, top)
        rows.output = replace(rows.output, logits=logits[len(rows) - rows.ends_prompt :])

    def _fork(self, prompt: ScheduledRows) -> list[ScheduledRows]:
        """A request's other samples draw their first tokens from the same logits."""
        first, forked = prompt.sequence, []
        with failing(first):
            for sequence in first.forks:
                self._commit(prompt)
                sequence.cache, sequence.taps = first.cache.fork(), list(first.taps)
                sequence.prompt_logprobs = first.prompt_logprobs
                forked.append(prompt.for_fork(sequence))
            first.forks = []
        return forked

    def _judge(self, rows: ScheduledRows) -> None:
        if not rows.emits:
            return
        sequence, draft, logits = rows.sequence, rows.draft, rows.output.logits
        sampler, tokens = sequence.sampler, sequence.tokens
        rows.overflowed = self.target.kernels.overflowed(logits)
        if sequence.request.logprobs is not None:
            rows.logprobs = LogprobReader(self.target.kernels, logits, sequence.request.logprobs)
        if count := min(self._drafter.top_choices, logits.shape[1]):
            rows.choices = self.target.kernels.top_k(logits, count)
        if rows.masks is not None:
            logits = mx.where(mx.array(rows.masks), logits, -mx.inf)
        if sequence.compares_probs and draft.tokens:  # with no draft, all rules agree
            rows.verdict = RuleVerdict(
                self._rule, sampler, logits, tokens, draft.tokens, draft.probs
            )
        else:
            rows.verdict = MatchVerdict(
                sampler, logits, tokens, draft.tokens, draft.parents, sequence.unread
            )

    def _emit(self, rows: ScheduledRows) -> None:
        sequence = rows.sequence
        if rows.prompt_logprobs is not None:
            following = sequence.prompt[rows.context + 1 :][: len(rows)]
            sequence.prompt_logprobs += map(rows.prompt_logprobs.read, range(len(rows)), following)
        if not rows.emits:
            return
        if rows.is_prompt:
            sequence.first_token_seconds = self.clock.last - sequence.admitted
        tokens: abc.Iterable[int] = rows.verdict
        if any(cast(list[bool], rows.overflowed.tolist())):
            tokens = tokens_before_overflow(self.target, rows, self.taps, self._judge)
        rows.accept(sequence.emit(tokens))
        sequence.last_logits = rows.output.logits, rows.path[-1]
        if rows.choices is not None:
            best = cast(list[list[int]], rows.choices.tolist())
            sequence.choices += (sorted(best[row]) for row in rows.path)
        if rows.logprobs is not None:
            sequence.logprobs += map(rows.logprobs.read, rows.path, rows.emitted)

    def _commit(self, rows: ScheduledRows) -> None:
        if rows.is_committed:
            return
        sequence, taps, rows.is_committed = rows.sequence, rows.kept_taps(), True
        sequence.cache.commit(None if rows.is_prompt else rows.path)
        if taps and (rows.is_prompt or self._holds_taps):
            sequence.taps.append(taps)
        if rows.is_prompt:
            self.save_prefix(sequence)
        else:
            sequence.cursor.keep(sequence.tokens[rows.context : sequence.context], taps)
            rows.notes |= self.speculator.settle(sequence, rows.emitted)

    def _tell_drafter(self, rows: ScheduledRows) -> None:
        sequence = rows.sequence
        starts = rows.ends_prompt and not sequence.finish_reason
        if not (starts or (self.observes and not rows.is_prompt)):
            return
        with self.clock.paused() as pause:
            if starts:
                self._start_drafter(sequence)
            sequence.cursor.on_verify(rows.verification())
        sequence.drafter_seconds += pause.seconds

    def _start_drafter(self, sequence: Sequence) -> None:
        context = DraftContext(
            sequence.tokens,
            len(sequence.prompt),
            sequence.draft_sampler(),
            sequence.continuation,
            self.speculator.start(sequence, sequence.cached_tokens),
            self.speculator.features,
            reuses_prefixes=self.prefixes is not None,
            choices=sequence.choices,
            cache=sequence.cache if self._drafter.reads_cache else None,
        )
        sequence.cursor = DraftCursor(self._drafter, context)
        sequence.cursor.keep(sequence.prompt, join_taps(sequence.taps, self._drafter.taps))
        if not self._holds_taps:
            sequence.taps = []

    def save_prefix(self, sequence: Sequence) -> None:
        if self.prefixes is not None:
            taps = join_taps(sequence.taps, self.taps)
            self.prefixes.store(sequence.tokens, sequence.cache, taps, len(sequence.prompt))


def _passes_mark(rows: ScheduledRows) -> bool:
    return rows.context % RELEASE_TOKENS + len(rows.emitted) >= RELEASE_TOKENS
