"""A whole pretrained model's tensors: to adapt it as a drafter, or to copy rows of its head."""

import os
from collections.abc import Sequence
from functools import cache

import mlx.core as mx

from specdec.checkpoints.adapter import LowRankUpdate
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.errors import SpecdecError
from specdec.kernels import Matrix
from specdec.kernels.gradients import LowRankMatrix
from specdec.learned.head import Head
from specdec.learned.loading import StoredWeights
from specdec.learned.settings import Settings
from specdec.learned.stored import are_alike, embedding_sample
from specdec.learned.weights import Weights
from specdec.store.home import short_path
from specdec.weights.converter import MATRIX_MODULES, read_matrix


class Pretrained:
    """A checkpoint's tensors by name. Each is read from disk on first use."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        checkpoint = find_checkpoint(path)
        model, config = checkpoint.open_model()
        self.name, self._modules = checkpoint.name, dict(model.named_modules())
        self.config = Settings(f"The config of {self.name}", config)
        self.tokenizer = checkpoint.open_tokenizer
        self.tensor = cache(self._tensor)
        self.size = cache(lambda name: mx.sqrt(mx.square(self.tensor(name)).mean()))

    @property
    def portable_name(self) -> str:
        """A name that resolves from any working directory, and omits the user's home."""
        is_local = os.path.isdir(os.path.expanduser(self.name))
        return short_path(os.path.abspath(os.path.expanduser(self.name))) if is_local else self.name

    def sample(self) -> list[float]:
        """A few values of its head, which identify the model even when it is quantised."""
        head = self.matrix(self.head)
        return embedding_sample(lambda ids: head.take(ids).dense(), len(head.weight))

    def is_like(self, sample: Sequence[float]) -> bool:
        return are_alike(self.sample(), sample)

    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each matrix in its layers, by module path."""
        paths = [
            p for p, m in self._modules.items() if ".layers." in p and isinstance(m, MATRIX_MODULES)
        ]
        return {
            p: (len(m.weight), m.inputs)
            for p, m in zip(paths, map(self.matrix, paths), strict=True)
        }

    def has(self, name: str) -> bool:
        path, _, part = name.rpartition(".")
        return part in self._modules.get(path, ())

    def matrix(self, path: str) -> Matrix:
        """Keeps the type that it is stored in."""
        return read_matrix(self._modules[path])

    @property
    def embedding(self) -> str:
        """The embedding's module path."""
        return self._find("embed_tokens", "wte")

    @property
    def head(self) -> str:
        """The head's module path, which is the embedding's if the two are tied."""
        return self._find("lm_head", "embed_tokens", "wte")

    def _find(self, *names: str) -> str:
        found = (
            path for name in names for path in self._modules if f".{path}".endswith(f".{name}")
        )
        if (path := next(found, None)) is None:
            raise SpecdecError(f"Cannot find {names[0]} in {self.name}. Use another model.")
        return path

    def _tensor(self, name: str) -> mx.array:
        """Converts it to float32."""
        path, _, part = name.rpartition(".")
        is_matrix = part == "weight" and isinstance(self._modules[path], MATRIX_MODULES)
        x = self.matrix(path).dense() if is_matrix else self._modules[path][part]
        return x.astype(mx.float32)


class LowRankWeights(Weights):
    """Hands out a pretrained model's tensors. Each matrix gains the product of two of `weights`,
    NAME.lora_B and NAME.lora_A, as in LoRA (Hu et al., 2021). All else is frozen."""

    def __init__(self, base: Pretrained, weights: Weights, rank: int) -> None:
        super().__init__(weights.target, weights.kernels, base.config)
        self._base, self._weights, self._rank = base, weights, rank

    def has(self, name: str) -> bool:
        return self._base.has(name)

    def skip(self, prefix: str) -> None:
        """Only what is asked for is read."""

    def array(self, name: str, *shape: int) -> mx.array:
        """A bias that the model lacks is zeros."""
        is_absent = name.endswith(".bias") and not self.has(name)
        return mx.zeros(shape) if is_absent else self._base.tensor(name)

    def table(self, name: str, *shape: int) -> Matrix:
        return Matrix(self._base.tensor(name))

    def head(self, matrix: Matrix | None = None, ids: Sequence[int] | None = None) -> Head:
        """The default matrix is the pretrained model's."""
        matrix = matrix or self.table(f"{self._base.head}.weight")
        return self._weights.head(
            matrix, ids or range(min(len(matrix.weight), self.target.vocab_size))
        )

    def _matrix(
        self, name: str, outputs: int, inputs: int, start: float, unit: mx.array | None
    ) -> Matrix:
        path, rank, matrix = name.removesuffix(".weight"), self._rank, self._weights.matrix
        # In this unit, values of size x in `up` change the matrix by x times its own size.
        unit = self._base.size(name) * (inputs / rank) ** 0.5
        down = matrix(f"{path}.lora_A", rank, inputs).weight
        up = matrix(f"{path}.lora_B", outputs, rank, start=0.0, unit=unit).weight
        return LowRankMatrix(self._base.tensor(name), down=down, up=up)


def read_update(base: Pretrained, weights: StoredWeights, digest: str) -> LowRankUpdate:
    """What training on `LowRankWeights` saved, to give `load_target` as its adapter."""
    rank = weights.config.integer("rank")
    factors = {
        path: (
            weights.dense(f"{path}.lora_A.weight", rank, inputs),
            weights.dense(f"{path}.lora_B.weight", outputs, rank),
        )
        for path, (outputs, inputs) in base.layer_matrices().items()
    }
    return LowRankUpdate(factors, digest[:16])
