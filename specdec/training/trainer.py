"""A training run, from its options to the saved drafter."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.engine import Request
from specdec.errors import SpecdecError, check_integer
from specdec.kernels.gradients import with_gradients
from specdec.learned import LearnedDrafter, Loss
from specdec.learned.drafter import as_trainable
from specdec.learned.loading import StoredWeights
from specdec.learned.losses import find_loss
from specdec.learned.stored import TEXT_VOCAB, Stored, target_fingerprint
from specdec.options.option import check_values
from specdec.options.schema import TrainConfig
from specdec.sampling import Sampling
from specdec.speculation import MAX_WIDTH
from specdec.speculation.digests import code_of
from specdec.store.job import hold
from specdec.system.memory import reusing_memory
from specdec.target import Prompt, Target
from specdec.training.answers import collect_answers, origin_of
from specdec.training.corpus import Corpus
from specdec.training.distillation import Distillation, Listener
from specdec.training.folder import TrainingFolder, TrainingRecord
from specdec.training.frozen import Frozen
from specdec.training.group import Group, check_shared
from specdec.training.parameters import Parameters, scorable_among
from specdec.training.shards import StoredAnswers

# Options left out of the setup. A resumed run may change the first three; `_setup` adds the rest.
NOT_IN_SETUP = ("answers", "taps", "checkpoint_seconds", "init", "loss")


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
) -> TrainingRecord:
    """Trains `drafter` on the target's greedy answers, saves it, and leaves it ready for use.

    The same call resumes a run that was stopped. `categories` has a label for each prompt.
    `options` are the `train.` options of docs/training.md. With no prompts, it trains on all that
    the folder `answers` holds.
    """
    if isinstance(prompts, str) or len(categories or prompts) != len(prompts):
        raise SpecdecError("train takes a list of prompts, and a category for each or for none.")
    labelled = list(zip(categories or [""] * len(prompts), prompts, strict=True))
    request = Request([], max_tokens, Sampling(), seed, template_kwargs=template_kwargs)
    folder = Path(output_dir).expanduser()
    trainer = Trainer(drafter, target, labelled, folder, request, TrainConfig(**options))
    with trainer.holding_folder():
        return trainer.finish(batch_size)


def check_trainable(drafter: object, output_dir: Path) -> LearnedDrafter:
    learned = as_trainable(drafter)
    learned.loader.check_untrained(output_dir)
    return learned


def check_training_options(options: TrainConfig) -> None:
    check_values(options, "train.")
    check_integer("train.width", options.width, 1, MAX_WIDTH)
    find_loss(options.loss)
    if not isinstance(options.taps, list | tuple):
        raise SpecdecError("train.taps must be a list, as in train.taps=[2,final].")


class Trainer:
    """The constructor checks the settings. `finish` does the work, inside `holding_folder`."""

    def __init__(
        self,
        drafter: LearnedDrafter,
        target: Target,
        prompts: Sequence[tuple[str, Prompt]],
        output_dir: Path,
        request: Request,
        options: TrainConfig,
    ) -> None:
        self._drafter, self._target = check_trainable(drafter, output_dir), target
        self._prompts, self._request, self._options = prompts, request, options
        self._answers = Path(options.answers or output_dir / "answers").expanduser()
        self.group = Group()
        check_training_options(options)
        check_integer("max_tokens", request.max_tokens, 2)
        if not set(drafter.loader.given_vocabulary(target) or ()) <= set(range(target.vocab_size)):
            raise SpecdecError(
                f"drafter.draft_vocab has ids that {target.name} lacks. Remove them."
            )
        init = None if options.init is None else drafter.loader.read(options.init)
        if init:
            init.check_trainable()
            init = drafter.prepare_init(init, target)
        self._frozen = self._freeze(init)
        drafter.build(first := Parameters(self._frozen, {}))  # this settles its taps
        if self._frozen.init:
            self._frozen.init.check_all_used()
        self._scorable = first.scorable
        self._taps = list(dict.fromkeys([*drafter.taps, "final"]))
        target.check_taps([*self._taps, *options.taps])
        tensor_file, alone = drafter.tensor_files[0], self.group.size == 1
        self._folder = TrainingFolder(output_dir, self._setup(init), tensor_file, alone)

    @contextmanager
    def holding_folder(self) -> Iterator[None]:
        group, folder, loss = self.group, self._folder, self._options.loss
        with ExitStack() as stack:
            self.record = TrainingRecord(dict(folder.options))
            if group.leads:
                stack.enter_context(hold(folder, threads=self._target.kernels.cpu_threads))
                code = code_of(self._drafter, loss if isinstance(loss, Loss) else None)
                self.record = folder.start({"code_digest": code})
            self.record.finished = group.from_leader(self.record.finished)
            check_shared(folder.first_file)
            yield

    def finish(
        self, batch_size: int, listen: Listener = lambda step, values: None
    ) -> TrainingRecord:
        check_integer("batch_size", batch_size, 1, 1024)
        options, folder = self._options, self._folder.path
        if not self.record.finished:
            answers = collect_answers(
                self._target,
                self._prompts,
                self._answers,
                list(dict.fromkeys([*self._taps, *options.taps])),
                self._request,
                tokens=options.tokens,
                batch_size=batch_size,
                group=self.group,
            )
            answers.taps = self._taps
            with reusing_memory():
                stored = self._begin(answers).run(self._folder, listen)
            if self.group.leads:
                stored.save(folder, self._drafter.tensor_files[0])
                self._folder.finish_with(self.record)
            self.record.finished = self.group.from_leader()
        self._drafter.loader.set_path(folder)
        return self.record

    def _freeze(self, init: Stored | None) -> Frozen:
        target, seed = self._target, self._request.seed
        kernels = with_gradients(target.kernels, self._options.byte_products)
        config = self._drafter.new_config(target) if init is None else init.config
        weights = None if init is None else StoredWeights(init, target, kernels=kernels)
        return Frozen(
            target, kernels, config | {"specdec": target_fingerprint(target)}, seed, init=weights
        )

    def _setup(self, init: Stored | None) -> dict[str, Any]:
        drafter, options, loss = self._drafter, self._options, self._options.loss
        settings = {
            name: value for name, value in vars(options).items() if name not in NOT_IN_SETUP
        }
        settings["vocabulary"] = drafter.loader.given_vocabulary(self._target) or options.vocabulary
        if isinstance(loss, Loss):
            plain = {k: v for k, v in vars(loss).items() if isinstance(v, int | float | str)}
            settings["loss"] = {"_target_": type(loss).__qualname__, **plain}
        elif loss != TrainConfig().loss:
            settings["loss"] = loss
        text_vocab = TEXT_VOCAB if drafter.loader.text_vocab is None else drafter.loader.text_vocab
        setup = {
            "drafter": drafter.recipe_name,
            "config": self._frozen.config,
            "train": settings,
            "answers": origin_of(self._target, self._prompts, self._request, self._answers),
            "cuts_loops": True,
            "text_vocab": text_vocab if drafter.follows_text else 0,
        }
        if init:
            recipe = drafter.new_config(self._target).get("recipe")  # the loss's own settings
            setup["init"] = {"digest": init.digest, "recipe": recipe}
        return setup

    def _begin(self, answers: StoredAnswers) -> Distillation:
        """From the checkpoint, if there is one."""
        begun, arrays = self._folder.load_checkpoint() or (None, {})
        self.group.from_leader()  # all have read it before the next is written
        record = self.record = begun or self.record
        if record.setup.get("cuts_loops"):
            answers.cut_loops()
        corpus = Corpus(answers, self._options.held_out, begun.data if begun else None)
        if corpus.splits_by_place and record.data != corpus.sizes:
            record.evaluations.clear()  # they were of prompts that it has trained on
        record.data = corpus.sizes
        frozen = replace(self._frozen, vocabulary=self._vocabulary(corpus))
        loop = Distillation(self._drafter, frozen, corpus, self._options, self.group, record)
        if begun:
            loop.resume(arrays)
        return loop

    def _vocabulary(self, corpus: Corpus) -> list[int] | None:
        target, size = self._target, self._options.vocabulary
        ids = self._drafter.loader.given_vocabulary(target) or corpus.vocabulary(
            size, target.vocab_size
        )
        return scorable_among(self._scorable, ids)
