"""Muon for the matrices and Adam for the rest, with their products on our kernels."""

from collections.abc import Collection
from dataclasses import dataclass, field

import mlx.core as mx

from specdec.kernels.gradients import StockGradients

MOMENTUM = 0.9
ADAM_BETAS = 0.9, 0.99
QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan et al.'s polynomial drives singular values towards 1
ITERATIONS = 4
ADAM_SIZE = 0.2  # the root mean square of a typical Adam update, which Muon's is scaled to
SMALL_TENSOR_RATE = 2.0  # gains and tables hold values near 1, far above a matrix's
WARM_UP, DECAY = 0.02, 0.8  # shares of the run


def rate_at(step: int, steps: int) -> float:
    """The share of the peak learning rate: a short rise, a plateau, and a straight fall to 0."""
    return min(1.0, (step + 1) / (WARM_UP * steps + 1), (steps - step) / (DECAY * steps))


@dataclass
class Optimizer:
    kernels: StockGradients
    matrices: Collection[str]
    weight_decay: float
    state: dict[str, mx.array] = field(default_factory=dict)

    def update(
        self, values: dict[str, mx.array], gradients: dict[str, mx.array], step: int, rate: float
    ) -> dict[str, mx.array]:
        return {
            name: self._muon(name, value, gradients[name], rate)
            if name in self.matrices
            else self._adam(name, value, gradients[name], step, SMALL_TENSOR_RATE * rate)
            for name, value in values.items()
        }

    def _muon(self, name: str, value: mx.array, gradient: mx.array, rate: float) -> mx.array:
        ahead = MOMENTUM * (self.state.get(f"momentum/{name}", 0.0) + gradient)
        self.state[f"momentum/{name}"] = ahead
        direction, scale = self._orthogonalise(gradient + ahead)  # Nesterov's look ahead
        size = rate * ADAM_SIZE * max(value.shape) ** 0.5
        return value * (1 - rate * self.weight_decay) - direction * (size * scale)

    def _orthogonalise(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Newton-Schulz. The result is x * scale, kept apart to spare passes over x."""
        product, (a, b, c) = self.kernels.product, QUINTIC
        tall, scale = x.shape[0] > x.shape[1], mx.array(1.0)
        for iteration in range(ITERATIONS):
            gram = product(x, x, "ab" if tall else "")
            if iteration == 0:  # brings the largest singular value to 1 at most
                scale = mx.rsqrt(mx.linalg.norm(gram) + 1e-20)
            gram = gram * (scale**2 * b / a)
            factor = product(gram * (c * a / b**2), gram, added=gram)
            x = product(x, factor, added=x) if tall else product(factor, x, "b", added=x)
            scale = scale * a
        return x, scale

    def _adam(
        self, name: str, value: mx.array, gradient: mx.array, step: int, rate: float
    ) -> mx.array:
        first, second = ADAM_BETAS
        mean = first * self.state.get(f"mean/{name}", 0.0) + gradient
        square = second * self.state.get(f"square/{name}", 0.0) + mx.square(gradient)
        self.state |= {f"mean/{name}": mean, f"square/{name}": square}
        # Both are plain decaying sums. These are the sums of their weights.
        weights = [(1 - beta ** (step + 1)) / (1 - beta) for beta in ADAM_BETAS]
        return value - mean * mx.rsqrt(square + 1e-16) * (rate * weights[1] ** 0.5 / weights[0])
