"""The training loop."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from time import perf_counter

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from specdec.errors import SpecdecError
from specdec.learned import LearnedDrafter
from specdec.learned.stored import Stored
from specdec.options.schema import TrainConfig
from specdec.store.sources import short_hash
from specdec.system.progress import progress_bar
from specdec.training.acceptance import measure_acceptance
from specdec.training.corpus import Corpus
from specdec.training.folder import TrainingFolder, TrainingRecord
from specdec.training.frozen import Frozen
from specdec.training.group import Group
from specdec.training.optimizer import rate_at
from specdec.training.student import Arrays, Student

log = logging.getLogger(__name__)

Listener = Callable[[int, dict[str, float]], None]  # hears a step's loss, or its evaluation


class Distillation:
    """Every process takes each step, on its share of the batch. Only the leader evaluates."""

    def __init__(
        self,
        drafter: LearnedDrafter,
        frozen: Frozen,
        corpus: Corpus,
        options: TrainConfig,
        group: Group,
        record: TrainingRecord,
    ) -> None:
        self._drafter, self._corpus, self._options = drafter, corpus, options
        self._group, self._record = group, record
        self._frozen = replace(frozen, tap_sizes=corpus.tap_sizes())
        text_vocab = record.setup.get("text_vocab", 0) if frozen.vocabulary else 0
        self._student = Student(drafter, self._frozen, options, text_vocab)
        self._batches = corpus.batches(options.batch_tokens, options.epochs, frozen.seed)
        self._losses: list[float] = []
        record.parameters = sum(value.size for value in self._student.parameters.values.values())

    def resume(self, arrays: Arrays) -> None:
        self._student.arrays = arrays
        log.info("Resuming after step %d.", self._record.steps)

    def run(self, folder: TrainingFolder, listen: Listener) -> Stored:
        record, options, leads = self._record, self._options, self._group.leads
        steps, saved_at = len(self._batches), perf_counter()
        pauses = {steps * i // options.evaluations for i in range(1, options.evaluations)}
        with progress_bar("Training", "steps") as progress:
            while record.steps < steps:
                values = self._step()
                listen(record.steps, values)
                progress(record.steps, steps, f"loss {np.mean(self._losses[-20:]):.3f}")
                if leads and record.steps in pauses:
                    self._evaluate(listen)
                if leads and perf_counter() - saved_at >= options.checkpoint_seconds:
                    folder.save_checkpoint(record, self._student.arrays)
                    saved_at = perf_counter()
        return self._evaluate(listen) if leads else self._stored()

    def _step(self) -> dict[str, float]:
        started, record = perf_counter(), self._record
        step, indices = record.steps, self._batches[record.steps]
        loss, local_gradients, rows = self._gradients(indices)
        loss, *means = self._group.mean([loss, *local_gradients.values()], rows)
        gradients = dict(zip(local_gradients, means, strict=True))
        rate = self._options.learning_rate * rate_at(step, len(self._batches))
        self._student.update(gradients, step, rate)
        if not math.isfinite(float(loss)):
            raise SpecdecError(
                f"The loss is {loss.item()} at step {step + 1}. "
                "Lower train.learning_rate, and choose another output_dir."
            )
        self._losses.append(float(loss))
        record.steps += 1
        record.anchors += sum(text.anchors for text in self._corpus.texts(indices))
        record.seconds += perf_counter() - started
        return {"loss": float(loss), "learning_rate": rate}

    def _gradients(self, indices: list[int]) -> tuple[mx.array, Arrays, int]:
        """On this process's share of the examples."""
        texts, step = self._corpus.texts(indices), self._record.steps
        ours = self._group.share([len(text.tokens) for text in texts])
        if not indices[ours]:
            return mx.array(0.0), tree_map(mx.zeros_like, self._student.parameters.values), 0
        anchors = [text.anchors for text in texts]
        return self._student.gradients(
            self._corpus.read(indices[ours]),
            texts,
            random=np.random.default_rng([self._frozen.seed, step]),
            others=(sum(anchors[: ours.start]), sum(anchors[ours.stop :])),
            progress=step / len(self._batches),
        )

    def _stored(self) -> Stored:
        record = self._record
        return self._student.stored(short_hash([record.setup, record.steps, self._losses]))

    def _evaluate(self, listen: Listener) -> Stored:
        """Through the drafter's own decoding path, on the very tensors that would be saved."""
        stored, target, record = self._stored(), self._frozen.target, self._record
        self._drafter.attach_stored(stored, target)
        if not (examples := self._corpus.held_out()):
            return stored
        found = measure_acceptance(self._drafter, target, examples, self._options.width)
        loss = round(float(np.mean(self._losses[-20:])), 4) if self._losses else None
        record.evaluations.append({"step": record.steps, "loss": loss, **asdict(found)})
        held_out = {
            f"acceptance_{i}": x for i, x in enumerate(found.by_position, 1) if x is not None
        }
        listen(record.steps, {"tokens_per_round": found.tokens_per_round, **held_out})
        rates = " ".join("-" if rate is None else f"{rate:.2f}" for rate in found.by_position)
        log.info(
            "Step %d: held-out acceptance by position %s; %.2f tokens a round",
            *(record.steps, rates, found.tokens_per_round),
        )
        return stored
