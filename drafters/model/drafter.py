"""Loads and trains a small model as a drafter."""

import json
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from drafters.model.decoding import Decoder, ModelState
from drafters.model.student import Student, read_taps, tap_projection
from drafters.model.translation import Translator
from drafters.trained import read_recipe, shipped
from specdec import DraftContext, LearnedDrafter, SpecdecError, Target, load_target
from specdec.learned import (
    Batch,
    BuildsDrafts,
    DraftBuilder,
    Pretrained,
    Stored,
    StoredWeights,
    Tap,
    Weights,
    cut_head,
    read_update,
    stamp_fits,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURE = "SpecdecAdaptedModel"
HEAD_WEIGHTS = "q8"  # of a draft vocabulary's rows, which are few, in a model that is quantised
# Described in docs/training.md. None takes the taps from the target's depth.
RECIPE: dict[str, object] = {"rank": 16, "taps": None, "anchors": 0.2, "gamma": 2.0}


class ModelDrafter(BuildsDrafts, LearnedDrafter[Any]):
    """`path` is a hub name, a folder, a model from `load_target`, or what `specdec train` made.

    A name is loaded when the drafter first meets a target, on that target's kernels.
    With `prompt_tokens`, it reads only so many of a longer prompt: a quarter from its start, and
    the rest from its end. That spares it most of a long prefill.
    With `adapted`, it takes the update that ships for this model and the target, if one does.
    """

    shipped = shipped("model")
    follows_text = True
    model: Target  # once attached

    def __init__(
        self,
        path: str | os.PathLike[str] | Target = DEFAULT_MODEL,
        weights: str = "q8",
        prompt_tokens: int | None = None,
        draft_vocab: str | os.PathLike[str] | int | None = None,
        text_vocab: int | None = None,
        recipe: dict[str, object] | None = None,
        adapted: bool = False,
    ) -> None:
        if prompt_tokens is not None and not (isinstance(prompt_tokens, int) and prompt_tokens > 0):
            raise SpecdecError(f"prompt_tokens must be 1 or more, or null, not {prompt_tokens!r}.")
        if path is None:
            raise SpecdecError(
                "This target names no small model. Set drafter.path, or use drafter=ngram."
            )
        self._given = path if isinstance(path, Target) else None
        if isinstance(path, Target):
            self.model = path
            path, weights = self.model.name, self.model.weights
        super().__init__(path, weights, draft_vocab, text_vocab)
        self._prompt_tokens, self._recipe = prompt_tokens, read_recipe(RECIPE, recipe)
        self._attached: Callable[[], Target | None] = lambda: None
        self._pretrained, self._adapted = cache(Pretrained), adapted
        self._update: Path | None = None  # the shipped update in use, if any

    @property
    def name(self) -> str:
        reads = f", reading {self._prompt_tokens}" if self._prompt_tokens else ""
        folder = os.path.basename(os.path.normpath(str(self._update or self.path)))
        return f"{folder} {self.weights}{reads}"

    @property
    def recipe_name(self) -> str:
        return "model"

    @property
    def cost_key(self) -> str:
        return f"{self.name} on {self.model.kernels.name}, {self.model.revision}{self._key}"

    def load_model(self, target: Target) -> Target:
        """Override this to make the model from the target."""
        if self._given is not None:
            return self._given
        if hasattr(self, "model") and self.model.kernels is target.kernels:
            return self.model
        return self._load(self.path, target)

    def attach(self, target: Target) -> None:
        if self._attached() is target:
            return
        if self._update:  # the last target's update is merged into the model
            self.taps = ()
            del self.model
        self._update = self._shipped_update(target)
        if self._given is None and (self._update or self.names_checkpoint(ARCHITECTURE)):
            self.attach_stored(self.read(target, self._update), target)
        else:
            self._use(self.load_model(target), target, Stored(self.name, {}, {}), None)

    def attach_stored(self, stored: Stored, target: Target) -> None:
        weights = StoredWeights(stored, target)
        base = self._base(weights)
        update = read_update(base, weights, stored.digest)
        from_taps = tap_projection(weights, base.config.integer("hidden_size"))
        weights.check_all_used()
        self.taps = tuple(read_taps(weights.config))
        target.check_taps(self.taps)
        self._use(self._load(base.name, target, update), target, stored, from_taps)

    def set_path(self, path: str | os.PathLike[str]) -> None:
        self.path, self._given, self._attached = path, None, lambda: None

    def start(self, context: DraftContext) -> Any:
        return self._decoder.start(context)

    def commit(self, state: ModelState, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        if taps:
            state.unseen.append(taps)

    def build_drafts(self, states: Sequence[ModelState], builders: Sequence[DraftBuilder]) -> None:
        self._decoder.build_drafts(states, builders)

    def check_untrained(self, output_dir: Path) -> None:
        if type(self).load_model is not ModelDrafter.load_model:
            raise SpecdecError(f"The drafter {self.name} defines no loss. Train drafter=model.")

    def new_config(self, target: Target) -> dict[str, Any]:
        if self.names_checkpoint(ARCHITECTURE):
            raise SpecdecError(
                "drafter.path is a trained drafter. Give it as train.init, and its base here."
            )
        recipe, base = self._recipe, self._pretrained(str(self.path))
        if (token := _first_difference(base.tokenizer(), target)) is not None:
            raise SpecdecError(
                f"{base.name} cannot be trained for {target.name}, since their token {token} "
                "differs. Use a model with the same tokenizer, or draft with this one untrained."
            )
        return {
            "architectures": [ARCHITECTURE],
            "base_model": base.portable_name,
            "base_sample": base.sample(),
            "rank": recipe.integer("rank", high=4096),
            "taps": recipe.get("taps", [max(0, target.depth - 4), "final"]),
            "recipe": {
                "anchors": recipe.number("anchors"),
                "gamma": recipe.number("gamma"),
                "prompt_tokens": self._prompt_tokens,
            },
        }

    def build(self, weights: Weights) -> Student:
        """For training alone. Decoding merges the updates, and runs the model as any target."""
        student = Student(self._base(weights), weights)
        self.taps = tuple(student.taps)
        return student

    def loss(self, model: Student, batch: Batch) -> mx.array:
        share, gamma = self._recipe.number("anchors"), self._recipe.number("gamma")
        return model.loss(batch, self._prompt_tokens, share, gamma)

    def _shipped_update(self, target: Target) -> Path | None:
        for folder in self.shipped if self._adapted and self._given is None else ():
            config = json.loads((folder / "config.json").read_bytes())
            if config["base_model"] == self.path and stamp_fits(config, target):
                return folder
        return None

    def _base(self, weights: Weights) -> Pretrained:
        config = weights.config
        if config.get("architectures") != [ARCHITECTURE]:
            raise config.error("describes no adapted small model", "Name its kind as drafter=.")
        base = self._pretrained(str(config.get("base_model")))
        if not base.is_like(config.items("base_sample", float)):
            raise config.error(f"was made from other weights of {base.name}", "Train it again.")
        return base

    def _load(self, path: Any, target: Target, adapter: Any = None) -> Target:
        # A draft need not be exact.
        name, threads = target.kernels.name.removesuffix("+exact"), target.kernels.threads
        return load_target(
            path, weights=self.weights, kernels=name, threads=threads, adapter=adapter
        )

    def _use(self, model: Target, target: Target, stored: Stored, from_taps: Any) -> None:
        whole, translates = target, _first_difference(model.tokenizer, target) is not None
        target = model if translates else target  # whose vocabulary the decoder drafts in
        stored, cut = self.with_options(stored, target), None
        if stored.vocabulary:
            shared = range(min(model.vocab_size, target.vocab_size))
            if not (ids := [token for token in stored.vocabulary if token in shared]):
                raise SpecdecError(f"{model.name} has no token of drafter.draft_vocab. Correct it.")
            weights = self.weights if self.weights in ("f32", "bf16") else HEAD_WEIGHTS
            cut = cut_head(target, model, ids, weights, stored.text_vocab)
        self.model, self.expanded = model, model.expanded
        self.note_vocabulary(stored)
        self._key = f", {stored.scores}" if cut else ""
        decoder = Decoder(target, model, self._prompt_tokens, cut, from_taps)
        self._decoder = Translator(whole, model, decoder) if translates else decoder
        self.top_choices *= not translates
        self._attached = weakref.ref(whole)


def _first_difference(tokenizer: Any, target: Target) -> int | None:
    """One side may have extra tokens at the end, as fine-tunes with added markers do."""
    if tokenizer is target.tokenizer:
        return None
    ours, theirs = ({i: s for s, i in t.get_vocab().items()} for t in (tokenizer, target.tokenizer))
    shared = range(min(max(ours), max(theirs)) + 1)
    return next((i for i in shared if ours.get(i) != theirs.get(i)), None)
