"""mlx-bun's trellis weights, which are read but never encoded.

They have the states and levels of our own trellis, in circles of 256 and with no rotation.
"""

import mlx.core as mx

from specdec.kernels import Matrix
from specdec.weights.formats.trellis import levels, read_states

CIRCLE = 256
SPREAD = 147.800537109375  # of the levels, which are divided by it


class BunMatrix(Matrix):
    """A circle is 256 inputs of one channel, and each channel has a scale."""

    circle, unit = CIRCLE, 1 / SPREAD

    def for_stock(self) -> Matrix:
        return Matrix(self.dense(), bias=self.bias)

    def dense(self) -> mx.array:
        assert self.scales is not None
        return self._rounded(self._values().reshape(len(self.weight), -1) * self.scales)

    def _values(self) -> mx.array:
        """(circles, 256), before the scales."""
        return mx.array(levels() / SPREAD)[read_states(self)]

    def _rounded(self, weights: mx.array) -> mx.array:
        """mlx-bun gives a model in bfloat16 scales in float16."""
        assert self.scales is not None
        return weights.astype(mx.float32 if self.scales.dtype == mx.float32 else mx.bfloat16)


class TransposedBunMatrix(BunMatrix):
    """A circle is one input of 256 channels, and each input has a scale.

    `weight` has the usual shape. Each 256 rows of it hold those channels' circles, input by input.
    """

    @property
    def format(self) -> tuple[object, ...]:
        return (*super().format, id(self))  # no other matrix has its inputs' scales

    def take(self, index: int | slice | mx.array) -> Matrix:
        return self.for_stock().take(index)

    def dense(self) -> mx.array:
        assert self.scales is not None
        tiles = self._values().reshape(-1, self.inputs, CIRCLE) * self.scales
        return self._rounded(tiles).swapaxes(1, 2).reshape(-1, self.inputs)


MATRICES: dict[str, type[Matrix]] = {"bun": BunMatrix, "bun_transposed": TransposedBunMatrix}


def from_stored(words: mx.array, scales: mx.array, bits: int, axis: int) -> Matrix:
    """`words` is (rows, words), or (pieces, rows, words) if the rows were cut into pieces.

    The stored rows are the outputs if `axis` is 1, and the inputs if it is 0.
    """
    if axis == 1:
        return BunMatrix(words, scales[:, None], bits=bits, mode="bun")
    inputs, circle_words = words.shape[-2], CIRCLE * bits // 32
    pieces = words.reshape(-1, inputs, words.shape[-1] // circle_words, circle_words)
    weight = pieces.swapaxes(1, 2).reshape(-1, inputs * bits // 32)
    return TransposedBunMatrix(weight, scales[:, None], bits=bits, mode="bun_transposed")
