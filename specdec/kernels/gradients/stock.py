"""Training's operators on stock MLX, which derives their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NoReturn, cast

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels.gradients.attention import BranchAttention, KeyRanges
from specdec.kernels.interface import Activation, Attention, AttentionSpec, Matrix, Norm, Projection
from specdec.kernels.stock import StockKernels
from specdec.kernels.unfused import UnfusedProjection


@dataclass(frozen=True, kw_only=True)
class LowRankMatrix(Matrix):
    """`weight` + `up` @ `down`. It is never formed, so a frozen weight needs no gradient."""

    down: mx.array  # (rank, inputs)
    up: mx.array  # (outputs, rank)


class Linear:
    """The parts' outputs side by side. Joining the weights costs less than joining the rows."""

    def __init__(self, kernels: "StockGradients", parts: Sequence[Matrix]) -> None:
        self._kernels = kernels
        self._weight, *self._bias = map(_joined, zip(*(p.arrays for p in parts), strict=True))
        self.nbytes, self._factors = self._weight.nbytes, None
        if updates := [part for part in parts if isinstance(part, LowRankMatrix)]:
            ends = list(accumulate(len(part.down) for part in updates))
            ups = [  # padded so that, once joined, they form a block-diagonal matrix
                mx.pad(part.up, [(0, 0), (end - len(part.down), ends[-1] - end)])
                for part, end in zip(updates, ends, strict=True)
            ]
            self._factors = _joined([part.down for part in updates]), _joined(ups)

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        linear = self._kernels.linear
        y = linear(x, self._weight, residual)
        if self._factors:
            down, up = self._factors
            y = linear(linear(x, down), up, y)
        return y + self._bias[0] if self._bias else y

    def lookup(self, ids: mx.array) -> mx.array:
        return self._weight[ids]


def _joined(arrays: Sequence[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(list(arrays))


class StockGradients(StockKernels):
    """All is float32, and nothing is evaluated or repacked ahead of time."""

    dtype: mx.Dtype | None = mx.float32
    # Is shown arrays between the pieces of a step, so that it can evaluate them and stop the step.
    pause: Callable[..., None] = staticmethod(lambda *arrays: None)

    def projection(
        self, parts: Sequence[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Projection:
        joins = gate is None and len({(type(part), part.bias is None) for part in parts}) == 1
        linears = [Linear(self, parts)] if joins else [Linear(self, [part]) for part in parts]
        if len(linears) == 1 and norm is None:
            return linears[0]
        return UnfusedProjection(self, linears, norm, gate)

    def experts(self, stacked: Matrix) -> NoReturn:
        raise SpecdecError("Training has no mixture of experts. Train a dense drafter.")

    def attention(self, spec: AttentionSpec) -> Attention:
        return cast(Attention, BranchAttention(self, spec))  # its layout is `Places`

    def norm(self, gain: mx.array, eps: float) -> Norm:
        return Norm(gain, eps)

    def product(
        self, a: mx.array, b: mx.array, flip: str = "", added: mx.array | None = None
    ) -> mx.array:
        """a @ b.T + added, after transposing the operands that `flip` names. It has no gradient."""
        self.pause(a, b)
        y = (a.T if "a" in flip else a) @ (b if "b" in flip else b.T)
        return y if added is None else y + added

    def linear(self, x: mx.array, weight: mx.array, added: mx.array | None = None) -> mx.array:
        return self.product(x, weight, added=added)

    def rotate(self, x: mx.array, cos: mx.array, sin: mx.array, dim: int) -> mx.array:
        """RoPE on each head of `dim` values, from (rows, pairs) tables."""
        pairs, heads = cos.shape[1], x.reshape(len(x), -1, dim)
        cos, sin = cos[:, None], sin[:, None]
        a, b, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
        turned = [a * cos - b * sin, a * sin + b * cos, rest]
        return mx.concatenate(turned, axis=-1).reshape(x.shape)

    def attend(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        key_ranges: KeyRanges,
        spec: AttentionSpec,
    ) -> mx.array:
        """One dense, masked attention for each sequence."""

        def by_head(x: mx.array) -> mx.array:
            return x.reshape(1, len(x), -1, spec.head_dim).swapaxes(1, 2)

        cuts, outputs = np.flatnonzero(np.diff(key_ranges.sequence)) + 1, []
        for rows in np.split(np.arange(len(queries)), cuts):
            first, end, draft_first, draft_end = key_ranges.ranges[rows].T[..., None]
            slots = np.arange(first.min(), max(end.max(), draft_end.max()))
            sees = (first <= slots) & (slots < end) | (draft_first <= slots) & (slots < draft_end)
            seen = mx.array(key_ranges.order[slots])
            asking = queries[int(rows[0]) : int(rows[-1]) + 1]
            out = mx.fast.scaled_dot_product_attention(
                *map(by_head, (asking, keys[seen], values[seen])),
                scale=spec.scale,
                mask=mx.array(sees),
            )
            outputs.append(out.swapaxes(1, 2).reshape(len(rows), -1))
        return mx.concatenate(outputs)

    def cross_entropy(self, logits: mx.array, probs: mx.array, picks: mx.array) -> mx.array:
        """(rows,): the cross-entropy of softmax(logits[i]) against probs[picks[i]]."""
        return mx.logsumexp(logits, axis=-1) - (probs[picks] * logits).sum(axis=-1)

    def overlap(self, logits: mx.array, probs: mx.array, picks: mx.array) -> mx.array:
        """(rows,): sum(min(softmax(logits[i]), probs[picks[i]])), the acceptance probability."""
        return mx.minimum(mx.softmax(logits, axis=-1), probs[picks]).sum(axis=-1)
