"""The training loop."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.engine import Request
from specdec.errors import SpecdecError, check_integer
from specdec.kernels.cores import taking_turn
from specdec.kernels.gradients import with_gradients
from specdec.learned import Batch, LearnedDrafter
from specdec.learned.stored import Stored, stamp
from specdec.memory import reusing_memory
from specdec.progress import progress_bar
from specdec.sampling import Sampling
from specdec.speculation.identity import code_of
from specdec.target import Prompt, Target
from specdec.training.acceptance import measure_acceptance
from specdec.training.answers import collect_answers, describe_origin
from specdec.training.corpus import Corpus
from specdec.training.folder import Report, TrainingFolder
from specdec.training.optimizer import Optimizer, rate_at
from specdec.training.options import TrainingOptions
from specdec.training.parameters import Frozen, Parameters
from specdec.training.shards import StoredAnswers

log = logging.getLogger(__name__)

FREE_TO_CHANGE = ("answers", "taps", "checkpoint_seconds")  # when a run is resumed


def train(
    drafter: LearnedDrafter,
    target: Target,
    prompts: Sequence[Prompt],
    output_dir: str | os.PathLike[str],
    *,
    categories: Sequence[str] | None = None,
    max_tokens: int = 128,
    batch_size: int = 32,
    seed: int = 0,
    template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Trains `drafter` on the target's greedy answers, saves it, and leaves it ready for use.

    The same call resumes a run that was stopped. `categories` has a label for each prompt.
    `options` are the `train.` options of docs/training.md.
    """
    if isinstance(prompts, str) or len(categories or prompts) != len(prompts):
        raise SpecdecError("train takes a list of prompts, and a category for each or for none.")
    labelled = list(zip(categories or [""] * len(prompts), prompts, strict=True))
    request = Request([], max_tokens, Sampling(), seed, template_kwargs=template_kwargs)
    folder = Path(output_dir).expanduser()
    run = Run(drafter, target, labelled, folder, request, TrainingOptions(**options))
    with run.holding_folder():
        return run.finish(batch_size)


def check_trainable(drafter: object) -> LearnedDrafter:
    if not isinstance(drafter, LearnedDrafter) or type(drafter).loss is LearnedDrafter.loss:
        raise SpecdecError(
            f"The drafter {getattr(drafter, 'name', drafter)} defines no loss to train with. "
            "Use drafter=mtp, dflash or dflash2, or a specdec.LearnedDrafter of your own."
        )
    return drafter


Listener = Callable[[int, dict[str, float]], None]  # hears a step's loss, or its evaluation


class Run:
    """Making one refuses bad settings. `finish` does the work, inside `holding_folder`."""

    def __init__(
        self,
        drafter: LearnedDrafter,
        target: Target,
        prompts: Sequence[tuple[str, Prompt]],
        output_dir: Path,
        request: Request,
        options: TrainingOptions,
    ) -> None:
        self._drafter, self._target = check_trainable(drafter), target
        self._prompts, self._request, self._options = prompts, request, options
        check_integer("max_tokens", request.max_tokens, 2)
        if drafter.path and Path(drafter.path).expanduser().resolve() != output_dir.resolve():
            raise SpecdecError("Training starts from scratch. Leave drafter.path out.")
        if drafter.weights != "stored":
            raise SpecdecError(
                "drafter.weights is for loading. Use train.weights for what is saved."
            )
        config = drafter.new_config(target) | {"specdec": stamp(target)}
        kernels = with_gradients(target.kernels, options.byte_products)
        if drafter.vocabulary and not set(drafter.vocabulary) <= set(range(target.vocab_size)):
            raise SpecdecError(
                f"drafter.draft_vocab has ids that {target.name} lacks. Remove them."
            )
        self._frozen = Frozen(target, kernels, config, request.seed)
        drafter.build(Parameters(self._frozen, {}))  # which settles its taps
        self._taps = list(dict.fromkeys([*drafter.taps, "final"]))
        target.check_taps([*self._taps, *options.taps])

        settings = {k: v for k, v in asdict(options).items() if k not in FREE_TO_CHANGE}
        settings["vocabulary"] = drafter.vocabulary or options.vocabulary
        setup = {"drafter": drafter.name, "config": config, "train": settings}
        setup["answers"] = describe_origin(target, prompts, request)
        self._folder = TrainingFolder(output_dir, setup, drafter.tensor_files[0])

    @contextmanager
    def holding_folder(self) -> Iterator[None]:
        with self._folder, taking_turn(self._target.kernels):
            self.report = self._folder.start({"code_digest": code_of(self._drafter)})
            yield

    def finish(self, batch_size: int, listen: Listener = lambda step, values: None) -> Report:
        self._listen = listen
        check_integer("batch_size", batch_size, 1, 1024)
        options, folder = self._options, self._folder.path
        if not self.report.finished:
            answers = collect_answers(
                self._target,
                self._prompts,
                os.path.expanduser(options.answers or folder / "answers"),
                list(dict.fromkeys([*self._taps, *options.taps])),
                self._request,
                tokens=options.tokens,
                batch_size=batch_size,
            )
            answers.taps = self._taps
            with reusing_memory():
                stored = self._distil(answers)
            stored.save(folder, self._drafter.tensor_files[0])
            self._folder.finish_with(self.report)
        self._drafter.set_path(folder)
        return self.report

    def _distil(self, answers: StoredAnswers) -> Stored:
        options, saved = self._options, self._folder.load_checkpoint()
        corpus = Corpus(answers, options.held_out, saved[0].data if saved else None)
        vocabulary = self._drafter.vocabulary or corpus.vocabulary(
            options.vocabulary, self._target.vocab_size
        )
        self._frozen = replace(self._frozen, vocabulary=vocabulary, tap_sizes=corpus.tap_sizes())
        parameters = Parameters(self._frozen, {})
        self._drafter.build(parameters)
        parameters.start_from(self._drafter.starting_values(parameters))
        optimizer = Optimizer(self._frozen.kernels, parameters.matrices, options.weight_decay)
        if saved:
            self.report, optimizer.state = saved
            parameters.values = {name: optimizer.state.pop(name) for name in parameters.values}
            log.info("Resuming after step %d.", self.report.steps)
        report = self.report
        if corpus.splits_by_place and report.data != corpus.sizes:
            report.evaluations.clear()  # they were of prompts that it has trained on
        report.data = corpus.sizes
        report.parameters = sum(value.size for value in parameters.values.values())

        batches = corpus.batches(options.batch_tokens, options.epochs, self._request.seed)
        steps, saved_at, losses = len(batches), perf_counter(), []
        pauses = {steps * i // options.evaluations for i in range(1, options.evaluations)}
        with progress_bar("Training", "steps") as progress:
            while report.steps < steps:
                losses.append(self._step(parameters, optimizer, corpus, batches))
                progress(report.steps, steps, f"loss {np.mean(losses[-20:]):.3f}")
                if report.steps in pauses:
                    self._evaluate(parameters, corpus, losses)
                if perf_counter() - saved_at >= options.checkpoint_seconds:
                    self._folder.save_checkpoint(report, parameters.values | optimizer.state)
                    saved_at = perf_counter()
        return self._evaluate(parameters, corpus, losses)

    def _step(
        self, parameters: Parameters, optimizer: Optimizer, corpus: Corpus, batches: list[list[int]]
    ) -> float:
        started, frozen, options, step = (
            perf_counter(),
            self._frozen,
            self._options,
            self.report.steps,
        )
        random = np.random.default_rng([frozen.seed, step])
        examples = corpus.read(batches[step])
        batch = Batch(examples, frozen.kernels, frozen.head, options.temperature, random)

        def loss_of(values: dict[str, mx.array]) -> mx.array:
            return self._drafter.loss(self._drafter.build(Parameters(frozen, values)), batch)

        with_gradient: Callable[..., Any] = mx.value_and_grad(loss_of)
        loss, gradients = with_gradient(parameters.values)
        rate = options.learning_rate * rate_at(step, len(batches))
        parameters.values = optimizer.update(parameters.values, gradients, step, rate)
        mx.eval(loss, parameters.values, optimizer.state)
        if not math.isfinite(loss.item()):
            raise SpecdecError(
                f"The loss is {loss.item()} at step {step + 1}. "
                "Lower train.learning_rate, and choose another output_dir."
            )
        self.report.steps += 1
        self.report.anchors += len(batch.anchors)
        self.report.seconds += perf_counter() - started
        self._listen(self.report.steps, {"loss": float(loss), "learning_rate": rate})
        return float(loss)

    def _evaluate(self, parameters: Parameters, corpus: Corpus, losses: list[float]) -> Stored:
        """Through the drafter's own decoding path, on the very tensors that would be saved."""
        frozen, options = self._frozen, self._options
        tensors, config = parameters.export(options.weights), frozen.config
        if options.weights.startswith("q"):
            config = config | {"quantization": {"bits": int(options.weights[1:]), "group_size": 64}}
        stored = Stored(self._drafter.name, config, tensors, frozen.vocabulary)
        self._drafter.attach_stored(stored, self._target)
        if not (examples := corpus.held_out()):
            return stored
        found = measure_acceptance(self._drafter, self._target, examples, options.width)
        loss = round(float(np.mean(losses[-20:])), 4) if losses else None
        self.report.evaluations.append({"step": self.report.steps, "loss": loss, **asdict(found)})
        held_out = {
            f"acceptance_{i}": x for i, x in enumerate(found.by_position, 1) if x is not None
        }
        self._listen(self.report.steps, {"tokens_per_round": found.tokens_per_round, **held_out})
        rates = " ".join("-" if rate is None else f"{rate:.2f}" for rate in found.by_position)
        log.info(
            "Step %d: held-out acceptance by position %s; %.2f tokens a round",
            *(self.report.steps, rates, found.tokens_per_round),
        )
        return stored
