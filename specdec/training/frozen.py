"""All that a training step needs and does not change."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.kernels import Matrix
from specdec.kernels.gradients import StockGradients
from specdec.learned import Head
from specdec.learned.head import head_rows
from specdec.learned.loading import StoredWeights
from specdec.target import Tap, Target


@dataclass
class Frozen:
    target: Target
    kernels: StockGradients
    config: dict[str, Any]
    seed: int
    vocabulary: list[int] | None = None
    tap_sizes: Mapping[Tap, mx.array] = field(default_factory=dict)
    init: StoredWeights | None = None  # the weights that fine-tuning starts from
    fixed: dict[str, mx.array] = field(default_factory=dict)  # its tensors that stay as they are

    @cached_property
    def head(self) -> Head:
        return self.head_with(())

    def head_with(self, text: Collection[int]) -> Head:
        """The target's head, cut to the vocabulary and then any other tokens of `text`.

        It is conditioned for 8-bit products. The matrix is centred, which only shifts each row of
        logits. A few input dimensions are huge, so the square root of their size moves into it.
        """
        ids, (matrix, centre, share) = self.vocabulary, self._core
        if ids and (added := np.setdiff1d(list(text), ids).astype(int).tolist()):
            rows = head_rows(self.target, added)
            weight = (rows.weight.astype(mx.float32) - centre) * share
            pairs = zip(matrix.arrays, [weight, *rows.arrays[1:]], strict=True)
            weight, *bias = (mx.concatenate(list(pair)) for pair in pairs)
            ids, matrix = [*ids, *added], Matrix(weight, bias=bias[0] if bias else None)
        score = self.kernels.projection([matrix])
        return Head(self.target, lambda x: score(x * (1 / share)), ids, ids)

    @cached_property
    def _core(self) -> tuple[Matrix, mx.array, mx.array]:
        rows = head_rows(self.target, self.vocabulary or range(self.target.vocab_size))
        weight = rows.weight.astype(mx.float32)
        centre, share = weight.mean(axis=0), mx.sqrt(self.tap_sizes.get("final", mx.array(1.0)))
        return Matrix((weight - centre) * share, bias=rows.bias), centre, share
