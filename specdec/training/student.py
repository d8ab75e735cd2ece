"""A drafter's parameters and their optimiser: the step that every kind of training takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from specdec.learned import Batch, LearnedDrafter
from specdec.learned.batch import Example
from specdec.learned.losses import find_loss
from specdec.learned.stored import Stored
from specdec.options.schema import TrainConfig
from specdec.training.frozen import Frozen
from specdec.training.optimizer import Optimizer
from specdec.training.parameters import Parameters

Arrays = dict[str, mx.array]


class Student:
    """`text_vocab` is the most tokens that a sequence adds to the vocabulary in decoding."""

    def __init__(
        self, drafter: LearnedDrafter, frozen: Frozen, options: TrainConfig, text_vocab: int
    ) -> None:
        self._drafter, self._frozen, self._options = drafter, frozen, options
        self._loss, self._text_vocab = find_loss(options.loss), text_vocab
        self.parameters = parameters = Parameters(frozen, {})
        drafter.build(parameters)
        if not frozen.init:
            parameters.start_from(drafter.starting_values(parameters))
        self._optimizer = Optimizer(frozen.kernels, parameters.matrices, options.weight_decay)

    @property
    def arrays(self) -> Arrays:
        """The parameters and the optimiser's state."""
        return self.parameters.values | self._optimizer.state

    @arrays.setter
    def arrays(self, arrays: Arrays) -> None:
        names = self.parameters.values.keys()
        self._optimizer.state = {name: x for name, x in arrays.items() if name not in names}
        self.parameters.values = {name: arrays[name] for name in names}

    def gradients(
        self, examples: Sequence[Example], texts: Sequence[Example], **batch_options: Any
    ) -> tuple[mx.array, Arrays, int]:
        """The loss on `examples`, its gradients, and the rows that it averages.

        `texts` are the whole step's examples, of which other processes may take some.
        """
        frozen, scorable = self._frozen, self.parameters.scorable
        # Decoding will add the text's tokens to the vocabulary, so training does too.
        tokens = {token for text in texts for token in text.tokens} if self._text_vocab else set()
        teacher = frozen.head_with(tokens if scorable is None else tokens.intersection(scorable))
        temperature = self._options.temperature
        batch = Batch(
            examples, frozen.kernels, teacher, temperature, loss=self._loss, **batch_options
        )

        def loss_of(values: Arrays) -> mx.array:
            model = self._drafter.build(Parameters(frozen, values, teacher))
            return self._drafter.loss(model, batch)

        with_gradient: Callable[..., Any] = mx.value_and_grad(loss_of)
        loss, gradients = with_gradient(self.parameters.values)
        return loss, gradients, batch.distilled or len(batch.anchors)

    def update(self, gradients: Arrays, step: int, rate: float) -> None:
        """Changes nothing if the kernels' `pause` raises."""
        optimizer = replace(self._optimizer, state=dict(self._optimizer.state))
        values = optimizer.update(self.parameters.values, gradients, step, rate)
        for array in (*optimizer.state.values(), *values.values()):
            self._frozen.kernels.pause(array)
        mx.eval(values, optimizer.state)
        self.parameters.values, self._optimizer = values, optimizer

    def stored(self, digest: str) -> Stored:
        """As a checkpoint, in the format of `train.weights`."""
        frozen, weights = self._frozen, self._options.weights
        config = {key: value for key, value in frozen.config.items() if key != "quantization"}
        if weights.startswith("q"):
            config["quantization"] = {"bits": int(weights[1:]), "group_size": 64}
        tensors, name = self.parameters.export(weights), self._drafter.name
        return Stored(name, config, tensors, frozen.vocabulary, "", digest, self._text_vocab)
