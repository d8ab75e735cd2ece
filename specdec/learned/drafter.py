"""A drafter with weights, which can be loaded and perhaps trained."""

from abc import abstractmethod
from typing import Any, Generic, TypeVar

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.learned.batch import Batch
from specdec.learned.head import Head
from specdec.learned.loader import CheckpointLayout, Loader, PathName
from specdec.learned.stored import Stored
from specdec.learned.weights import Weights
from specdec.speculation import Drafter, traits_of
from specdec.speculation.protocols import optional
from specdec.system.memory import release_memory
from specdec.target import Target

Model = TypeVar("Model")  # what `build` returns


class LearnedDrafter(Drafter, CheckpointLayout, Generic[Model]):
    """Write `build`, and `loss` to make it trainable. `attach` leaves the result in `self.model`.

    Args:
        path: a hub name, a folder or a safetensors file.
        weights: `stored`, or a format to convert to on load, as for a target.
        draft_vocab: a file to use in place of the drafter's own draft_vocab.json, or a number of
            ids from the first, which in most tokenizers are the commonest.
        text_vocab: the most tokens that a sequence adds to the draft vocabulary.
    """

    follows_text = False  # set it if each sequence drafts with `Head.for_sequence`
    # `attach` sets these.
    model: Model
    checkpoint_digest = ""
    _key = ""

    def __init__(
        self,
        path: PathName | None = None,
        weights: str = "stored",
        draft_vocab: PathName | int | None = None,
        text_vocab: int | None = None,
    ) -> None:
        self.loader = Loader(type(self), path, weights, draft_vocab, text_vocab)

    @abstractmethod
    def build(self, weights: Weights) -> Model:
        """The model, made from the tensors that it asks `weights` for. It may set `self.taps`.

        Training calls this at every step, with kernels that have gradients.
        """

    def new_config(self, target: Target) -> dict[str, Any]:
        """The config.json of a drafter that is about to be trained."""
        return {}

    def prepare_init(self, stored: Stored, target: Target) -> Stored:
        """The checkpoint that fine-tuning starts from, with anything that the recipe adds to it."""
        return stored

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        """By name, the tensors that training should not start at their defaults."""
        return {}

    @optional
    def loss(self, model: Model, batch: Batch) -> mx.array:
        """A scalar for training to lower."""
        raise NotImplementedError

    @optional
    def export(self, target: Target, tensors: dict[str, mx.array]) -> dict[str, Any]:
        """Its own keys of a config in speculators' layout, with `speculative_tokens`. It may
        change `tensors` to fit."""
        raise no_layout(self)

    @property
    def recipe_name(self) -> str:
        """Its name in a training record, which training must not change."""
        return self.name

    @property
    def cost_key(self) -> str:
        return f"{self.name}, {self._key}"

    @property
    def loads_slowly(self) -> bool:
        """Whether `attach_stored` takes too long to be called between two prompts."""
        return self.loader.converter.is_slow

    def in_vocabulary(self, state: Any, token: int) -> bool | None:
        head = getattr(state, "head", None)
        if not isinstance(head, Head) or head.ids is None:
            return None
        head.catch_up()
        return bool(mx.any(head.ids == token))

    def attach(self, target: Target) -> None:
        if not self.loader.is_loaded_for(target):
            self.attach_stored(self.loader.open(target, self.name), target)
            release_memory()  # the tensors took it, before they were packed

    def attach_stored(self, stored: Stored, target: Target) -> None:
        """As `attach`, with tensors that are in memory: read from `path`, or under training."""

        def build(weights: Weights) -> None:
            self.model = self.build(weights)

        stored = self.loader.with_options(stored, target, self.follows_text)
        self.checkpoint_digest, self.top_choices = stored.identity, stored.top_choices
        self.loader.load(stored, target, self, build)
        self.expanded = self.loader.converter.is_expanded_on(target.kernels)
        self._key = f"{self.loader.weights}, {stored.scores}, {stored.revision}"


def as_trainable(drafter: object) -> LearnedDrafter:
    if isinstance(drafter, LearnedDrafter) and traits_of(drafter).trains:
        return drafter
    raise SpecdecError(
        f"The drafter {getattr(drafter, 'name', drafter)} defines no loss to train with. Use "
        "one with weights, such as drafter=mtp, or a LearnedDrafter of your own."
    )


def no_layout(drafter: object) -> SpecdecError:
    return SpecdecError(
        f"speculators has no layout for the drafter {getattr(drafter, 'name', drafter)}. "
        "Export one that is a dflash, dflash2, dspark, eagle3 or peagle."
    )
