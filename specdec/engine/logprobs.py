"""Log-probabilities of the raw logits. The kernels are row-invariant, so no drafter moves them."""

import mlx.core as mx
import numpy as np

from specdec.engine.outputs import Logprobs
from specdec.kernels import Kernels


class LogprobReader:
    """Scores every row lazily, so that reading the kept ones needs no second wait."""

    def __init__(self, kernels: Kernels, logits: mx.array, top: int) -> None:
        top = min(top, logits.shape[1])
        best = kernels.top_k(logits, top) if top else mx.zeros((len(logits), 0), mx.int32)
        self.work = kernels.log_softmax(logits), best, kernels.entropy(logits)

    def read(self, row: int, token: int) -> Logprobs:
        logprobs, best, entropy = (np.asarray(array)[row] for array in self.work)
        ranked = sorted(best.tolist(), key=lambda id: (-logprobs[id], id))
        top = {id: float(logprobs[id]) for id in ranked}
        return Logprobs(token, float(logprobs[token]), top, float(entropy))
