"""A projection, a mixture of experts and a race of tokens, built from separate operators."""

from collections.abc import Sequence

import mlx.core as mx

from specdec.kernels.interface import Activation, Filters, Kernels, MixtureSpec, Norm, Projection

SORTED_FROM = 64  # from this many (row, expert) pairs on, sort them by expert, as mlx-lm does


class UnfusedProjection:
    """Serves stock MLX, and native parts whose formats differ and so cannot be stacked.

    With a gate, `parts` is the gates and the values: as two parts, or as the halves of one.
    """

    def __init__(
        self,
        kernels: Kernels,
        parts: Sequence[Projection],
        norm: Norm | None,
        gate: Activation | None,
    ) -> None:
        self._kernels, self._parts, self._norm, self._gate = kernels, parts, norm, gate

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        if self._norm is not None:
            x = self._kernels.rms_norm(x, self._norm)
        outputs = [part(x) for part in self._parts]
        if self._gate is not None:
            halves = mx.split(outputs[0], 2, axis=-1) if len(outputs) == 1 else outputs
            y = self._kernels.gate(self._gate, *halves)
        else:
            y = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=-1)
        return y if residual is None else residual + y

    def lookup(self, ids: mx.array) -> mx.array:
        (table,) = self._parts
        return table.lookup(ids)


class UnfusedMixture:
    def __init__(self, kernels: Kernels, spec: MixtureSpec) -> None:
        self._kernels, self._norm = kernels, spec.norm
        self._chosen, self._renormalises = spec.chosen, spec.renormalises
        self._router = kernels.projection([spec.router])
        stacks = spec.gate, spec.up, spec.down
        self._gate, self._up, self._down = map(kernels.experts, stacks)
        every = sum(array.nbytes for stack in stacks for array in stack.arrays)
        self.nbytes = self._router.nbytes + every * spec.chosen // len(spec.gate.weight)
        self._shared: list[Projection] = []
        if shared := spec.shared:
            gate_up = kernels.projection([shared.gate, shared.up], gate="silu")
            self._shared = [
                gate_up,
                *(kernels.projection([m]) for m in (shared.down, shared.scorer)),
            ]
        self.nbytes += sum(part.nbytes for part in self._shared)

    def __call__(self, x: mx.array, residual: mx.array) -> mx.array:
        kernels = self._kernels
        x = kernels.rms_norm(x, self._norm)
        chosen, shares = route(kernels, self._router(x), self._chosen, self._renormalises)
        experts = chosen.flatten()
        if is_sorted := experts.size >= SORTED_FROM:
            order = mx.argsort(experts)
            rows, experts = x[order // self._chosen], experts[order]
        else:
            rows = mx.broadcast_to(x[:, None], (*chosen.shape, x.shape[1])).flatten(0, 1)
        gates, values = (half(rows, experts, is_sorted) for half in (self._gate, self._up))
        y = self._down(kernels.gate("silu", gates, values), experts, is_sorted)
        y = (y[mx.argsort(order)] if is_sorted else y).reshape(*chosen.shape, -1)
        y = (y * shares[..., None].astype(y.dtype)).sum(axis=1)
        if self._shared:
            gate_up, down, scorer = self._shared
            y += kernels.gate("sigmoid", mx.broadcast_to(scorer(x), y.shape), down(gate_up(x)))
        return residual + y


def route(
    kernels: Kernels, scores: mx.array, count: int, renormalises: bool
) -> tuple[mx.array, mx.array]:
    """(rows, count) each: a row's best experts, and their shares of its output."""
    chosen = kernels.top_k(scores, count)
    if renormalises:
        return chosen, kernels.softmax(mx.take_along_axis(scores, chosen, axis=1))
    return chosen, mx.take_along_axis(kernels.softmax(scores), chosen, axis=1)


def race_by_draws(
    kernels: Kernels, logits: mx.array, keys: list[int], filters: Filters, count: int
) -> mx.array:
    """Draws again and again with the same noise, each time without the winners so far."""
    lowest = mx.array(-mx.inf, logits.dtype)
    winner = kernels.sample(logits, keys, filters)[:, None]
    winners = [winner]  # (rows, 1) each
    for _ in range(count - 1):
        logits = mx.put_along_axis(logits, winner, lowest, axis=1)
        winner = kernels.sample(logits, keys, filters)[:, None]
        winners.append(mx.where(mx.take_along_axis(logits, winner, axis=1) > lowest, winner, -1))
    return mx.concatenate(winners, axis=1)
