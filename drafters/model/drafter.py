"""Loads and trains a small model as a drafter."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import mlx.core as mx

from drafters.model.decoding import Decoder, ModelState
from drafters.model.loader import ARCHITECTURE, ModelLoader
from drafters.model.student import Student, read_taps, tap_projection
from drafters.model.translation import Translator
from drafters.trained import read_recipe, shipped
from specdec import DraftContext, LearnedDrafter, SpecdecError, Target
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
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_WEIGHTS = "q8"  # a quantised model keeps a draft vocabulary's few rows in this format
MAX_GUESSES = 16
# The recipe is described in docs/training.md. None takes the taps from the target's depth.
RECIPE: dict[str, object] = {"rank": 16, "taps": None, "anchors": 0.2, "gamma": 2.0}


class ModelDrafter(BuildsDrafts, LearnedDrafter[Any]):
    """`path` is a hub name, a folder, a model from `load_target`, or what `specdec train` made.

    A name is loaded when the drafter first meets a target, on that target's kernels.
    With `prompt_tokens`, it reads only so many of a longer prompt: a quarter from its start, and
    the rest from its end. That spares it most of a long prefill.
    With `copies`, lookups in the part that it skips correct its logits.
    With `adapted`, it takes the update that ships for this model and the target, if one does.
    With `guesses`, a step also takes up to so many tokens from a lookup, which may spare steps.
    Without `use_taps`, a trained one decodes with no taps, and so keeps its accepted tokens' rows.
    """

    shipped = shipped("model")
    follows_text = True
    model: Target  # `attach` sets it

    def __init__(
        self,
        path: str | os.PathLike[str] | Target = DEFAULT_MODEL,
        weights: str = "q8",
        prompt_tokens: int | None = None,
        draft_vocab: str | os.PathLike[str] | int | None = None,
        text_vocab: int | None = None,
        recipe: dict[str, object] | None = None,
        adapted: bool = False,
        copies: bool = False,
        guesses: int = 0,
        use_taps: bool = True,
    ) -> None:
        if prompt_tokens is not None and not (isinstance(prompt_tokens, int) and prompt_tokens > 0):
            raise SpecdecError(f"prompt_tokens must be 1 or more, or null, not {prompt_tokens!r}.")
        if not (isinstance(guesses, int) and 0 <= guesses <= MAX_GUESSES):
            raise SpecdecError(f"guesses must be from 0 to {MAX_GUESSES}, not {guesses!r}.")
        if path is None:
            raise SpecdecError(
                "This target names no small model. Set drafter.path, or use drafter=ngram."
            )
        given = None
        if isinstance(path, Target):
            self.model = given = path
            path, weights = given.name, given.weights
        self.loader: ModelLoader = ModelLoader(
            type(self), path, weights, draft_vocab, text_vocab, given=given, adapted=adapted
        )
        self._prompt_tokens, self._copies, self._guesses = prompt_tokens, copies, guesses
        self._use_taps = use_taps
        self._recipe = read_recipe(RECIPE, recipe)
        self._pretrained = cache(Pretrained)
        self._plain_model: Target | None = None  # it serves again for another target
        self._has_update = False  # if so, its taps are the update's

    @property
    def name(self) -> str:
        reads = f", reading {self._prompt_tokens}" if self._prompt_tokens else ""
        folder = os.path.basename(os.path.normpath(str(self.loader.update or self.loader.path)))
        return f"{folder} {self.loader.weights}{reads}"

    @property
    def recipe_name(self) -> str:
        return "model"

    @property
    def cost_key(self) -> str:
        return f"{self.name} on {self.model.kernels.name}, {self.model.revision}{self._key}"

    @property
    def loads_slowly(self) -> bool:
        return True  # an update is merged into the whole model

    def load_model(self, target: Target) -> Target:
        """Override this to make the model from the target."""
        if self.loader.given is not None:
            return self.loader.given
        if self._plain_model is None or self._plain_model.kernels is not target.kernels:
            self._plain_model = self.loader.load_model(self.loader.path, target)
        return self._plain_model

    def attach_stored(self, stored: Stored, target: Target) -> None:
        """Decoding merges any update into the model, and runs that as it would a target."""
        if not stored.tensors:
            if self._has_update:
                self.taps, self._has_update = (), False
            self._use(self.load_model(target), target, stored, None)
            return
        weights = StoredWeights(stored, target)
        base = self._base(weights)
        update = read_update(base, weights, stored.digest)
        from_taps = tap_projection(weights, base.config.integer("hidden_size"))
        weights.check_all_used()
        self.taps = tuple(read_taps(weights.config)) if self._use_taps else ()
        target.check_taps(self.taps)
        self._plain_model, self._has_update = None, True
        self._use(self.loader.load_model(base.name, target, update), target, stored, from_taps)

    def start(self, context: DraftContext) -> Any:
        return self._decoder.start(context)

    def commit(self, state: ModelState, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        if taps:
            state.unseen.append(taps)

    def build_drafts(self, states: Sequence[ModelState], builders: Sequence[DraftBuilder]) -> None:
        self._decoder.build_drafts(states, builders)

    def new_config(self, target: Target) -> dict[str, Any]:
        if self.loader.has_architecture(ARCHITECTURE):
            raise SpecdecError(
                "drafter.path is a trained drafter. Give it as train.init, and its base here."
            )
        recipe = self._recipe
        base = self._pretrained(str(self.loader.path))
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
        """The model with its update apart, which is what training needs."""
        student = Student(self._base(weights), weights)
        self.taps = tuple(student.taps)
        return student

    def loss(self, model: Student, batch: Batch) -> mx.array:
        share, gamma = self._recipe.number("anchors"), self._recipe.number("gamma")
        return model.loss(batch, self._prompt_tokens, share, gamma)

    def _base(self, weights: Weights) -> Pretrained:
        config = weights.config
        if config.get("architectures") != [ARCHITECTURE]:
            raise config.error("describes no adapted small model", "Name its kind as drafter=.")
        base = self._pretrained(str(config.get("base_model")))
        if not base.is_like(config.items("base_sample", float)):
            raise config.error(f"was made from other weights of {base.name}", "Train it again.")
        return base

    def _use(self, model: Target, target: Target, stored: Stored, from_taps: Any) -> None:
        translates = _first_difference(model.tokenizer, target) is not None
        reader = model if translates else target  # the decoder drafts in this one's vocabulary
        stored = self.loader.with_options(stored, reader, self.follows_text)
        cut = None
        if stored.vocabulary:
            shared = range(min(model.vocab_size, reader.vocab_size))
            ids = [token for token in stored.vocabulary if token in shared]
            if not ids:
                raise SpecdecError(f"{model.name} has no token of drafter.draft_vocab. Correct it.")
            is_float = self.loader.weights in ("f32", "bf16")
            weights = self.loader.weights if is_float else HEAD_WEIGHTS
            cut = cut_head(reader, model, ids, weights, stored.text_vocab)
        self.model = model
        self.expanded = model.expanded
        self.checkpoint_digest = stored.identity
        self.top_choices = 0 if translates else stored.top_choices
        # A translated text may change behind the index, and a padded id cannot be fed.
        guesses = 0 if translates or model.vocab_size < target.vocab_size else self._guesses
        from_taps = from_taps if self._use_taps else None
        self._key = f", {stored.scores}" if cut else ""
        self._key += ", copying" if self._copies else ""
        self._key += f", {guesses} guesses" if guesses else ""
        self._key += "" if self._use_taps else ", no taps"
        decoder = Decoder(reader, model, self._prompt_tokens, cut, from_taps, self._copies, guesses)
        self._decoder = Translator(target, model, decoder) if translates else decoder
        self.loader.note_loaded(target)


def _first_difference(tokenizer: Any, target: Target) -> int | None:
    """One side may have extra tokens at the end, as fine-tunes with added markers do."""
    if tokenizer is target.tokenizer:
        return None
    ours, theirs = ({i: s for s, i in t.get_vocab().items()} for t in (tokenizer, target.tokenizer))
    shared = range(min(max(ours), max(theirs)) + 1)
    return next((i for i in shared if ours.get(i) != theirs.get(i)), None)
