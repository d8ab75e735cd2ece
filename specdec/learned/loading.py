"""A checkpoint's tensors, handed out strictly."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx

from specdec.checkpoints.bun import Fold
from specdec.errors import SpecdecError
from specdec.kernels import Kernels, Matrix
from specdec.learned.head import FullMatrix, Head, cut_head
from specdec.learned.settings import Settings
from specdec.learned.stored import FINGERPRINT_FORMAT, Stored, is_made_for
from specdec.learned.weights import Weights
from specdec.target import Target
from specdec.weights import Converter

ADVICE = "Check that drafter= names its kind, and that it was made for this target."
# The modes, by bits and group size. Their scales are bytes, and they have no biases.
FLOAT_MODES = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8"}


class StoredWeights(Weights):
    """Gives a drafter's `build` the tensors of a checkpoint."""

    def __init__(
        self,
        stored: Stored,
        target: Target,
        converter: Converter | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        converter, kernels = converter or Converter("stored"), kernels or target.kernels
        super().__init__(target, kernels, Settings(f"The config of {stored.name}", stored.config))
        self._stored, self._converter, self._unused = stored, converter, set(stored.tensors)
        self._check_target()
        if stored.fold:
            self._use_folded_target(stored.fold)
        converter.check_exceptions(stored.tensors)
        # Stock MLX would widen a matrix of another type than its input at every call.
        self._dtype = None if self.kernels.native else target.embed([0]).dtype

    def has(self, name: str) -> bool:
        return name in self._stored.tensors

    def skip(self, prefix: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def array(self, name: str, *shape: int) -> mx.array:
        x = self._take(name, shape)
        if mx.issubdtype(x.dtype, mx.floating):
            x = x.astype(self.kernels.dtype) if self.kernels.dtype else self._converter.vector(x)
        mx.eval(x)
        return x

    def table(self, name: str, *shape: int) -> Matrix:
        stem = name.removesuffix(".weight")
        if not self.has(f"{stem}.scales"):
            weight = self._take(name, shape)
            if weight.dtype not in (mx.float32, mx.float16, mx.bfloat16):
                raise SpecdecError(
                    f"{name} in {self._stored.name} is {weight.dtype}, with no {stem}.scales. "
                    "Use weights that are floats, or quantised by MLX."
                )
            return self._converter.convert(Matrix(weight), path=stem)
        # The sizes of the codes and the scales tell how MLX quantised it.
        weight, scales = self._find(name), self._find(f"{stem}.scales")
        bits, group_size = 32 * weight.shape[-1] // shape[-1], shape[-1] // scales.shape[-1]
        mode = FLOAT_MODES.get((bits, group_size)) if scales.dtype == mx.uint8 else "affine"
        is_affine = bits in (2, 3, 4, 5, 6, 8) and group_size in (32, 64, 128)
        if mode is None or (mode == "affine" and not is_affine):
            raise self._misfit(name, weight.shape, shape)
        weight = self._take(name, (*shape[:-1], shape[-1] * bits // 32))
        groups = (*shape[:-1], shape[-1] // group_size)
        scales = self._take(f"{stem}.scales", groups)
        biases = self._take(f"{stem}.biases", groups) if mode == "affine" else None
        matrix = Matrix(weight, scales, biases, bits, group_size, mode)
        if mode != "affine" and self.kernels.native:  # the native kernels lack these modes
            matrix = Matrix(matrix.dense())
        return self._converter.convert(matrix, path=stem)

    def dense(self, name: str, *shape: int) -> mx.array:
        """Any tensor, unquantised: in float32, unless it holds integers."""
        is_coded = self.has(f"{name.removesuffix('.weight')}.scales")
        x = self.table(name, *shape).dense() if is_coded else self._take(name, shape)
        return x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x

    def head(self, matrix: Matrix | None = None, ids: Sequence[int] | None = None) -> Head:
        target, wanted, max_added = self.target, self._stored.vocabulary, self._stored.text_vocab
        for listed in (ids, wanted):
            if listed is not None and not 0 <= min(listed) <= max(listed) < target.vocab_size:
                raise SpecdecError(
                    f"The draft vocabulary of {self._stored.name} has ids outside the "
                    f"{target.vocab_size:,} of {target.name}. Use one made for this target."
                )
        if wanted is None:
            score = target.network.head if matrix is None else self.kernels.projection([matrix])
            return Head(target, score, ids)
        if matrix is None:
            converter = self._converter
            if converter.name == "stored":
                converter = Converter("q8" if target.weights == "stored" else target.weights)
            return cut_head(target, target, wanted, converter, max_added, self.kernels)
        row_of = {token: row for row, token in enumerate(ids or range(target.vocab_size))}
        kept = dict(sorted((row_of[token], token) for token in wanted if token in row_of))
        if not kept:
            raise SpecdecError(
                f"{self._stored.name} drafts no token of its draft vocabulary. Leave that out."
            )
        project = self.kernels.projection([matrix.take(mx.array(list(kept)))])
        full = FullMatrix(row_of, partial(_dense_rows, matrix), max_added)
        return Head(target, project, list(kept.values()), list(kept), full)

    def check_all_used(self) -> None:
        if unused := sorted(self._unused):
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise SpecdecError(
                f"{self._stored.name} has the unexpected tensor {unused[0]}{more}. {ADVICE}"
            )

    def _find(self, name: str, shape: Sequence[int] | None = None) -> mx.array:
        if not self.has(name):
            raise SpecdecError(f"{self._stored.name} lacks the tensor {name}. {ADVICE}")
        tensor = self._stored.tensors[name]
        if not tensor.size or not tensor.ndim or (shape and tensor.shape != tuple(shape)):
            raise self._misfit(name, tensor.shape, shape or ())
        return tensor

    def _take(self, name: str, shape: Sequence[int]) -> mx.array:
        self._find(name, shape)
        self._unused.discard(name)
        tensor = self._stored.take(name)
        is_float = mx.issubdtype(tensor.dtype, mx.floating)
        return tensor.astype(self._dtype) if self._dtype and is_float else tensor

    def _misfit(self, name: str, found: Sequence[int], shape: Sequence[int]) -> SpecdecError:
        return SpecdecError(
            f"{name} in {self._stored.name} has the shape {list(found)}, but {list(shape)} is "
            f"needed for {self.target.name}. {ADVICE}"
        )

    def _use_folded_target(self, fold: Fold) -> None:
        """Takes the target's embedding, head and states as they are stored, not turned back."""
        folded_by = getattr(self.target.network, "folded_by", None)
        if not (found := folded_by and folded_by(fold)):
            raise SpecdecError(
                f"{self._stored.name} has a rotation folded in, which {self.target.name} lacks. "
                "Use it with the model that it came with."
            )
        network, self.read_final = found
        self.target = replace(self.target, network=network)

    def _check_target(self) -> None:
        """Refuses a drafter made for another target, by its config's sizes and fingerprint."""
        target, ours = self.target, self.config.within("specdec")
        FINGERPRINT_FORMAT.parse({"format_version": 1} | ours.get("specdec", {}), self._stored.name)
        config = self.config.within("text_config", "transformer_layer_config", "dflash_config")
        hidden = next(
            filter(config.get, ["target_hidden_size", "backbone_hidden_size"]), "hidden_size"
        )
        sizes = {hidden: target.hidden_size, "vocab_size": target.vocab_size}
        sizes["num_target_layers"] = target.depth
        causes = [
            f"its {key} is {config.get(key)}, not {size}"
            for key, size in sizes.items()
            if config.integer(key, size) != size
        ]
        sample = ours.get("specdec") and ours.items("embedding_sample", float, [])
        if sample and not causes and not is_made_for(self._stored.config, target):
            causes.append("the embeddings differ")
        if causes:
            made_for = ours.within("speculators_config").within("verifier")
            other = made_for.get("target") or made_for.get("name_or_path") or "another target"
            raise SpecdecError(
                f"{self._stored.name} was made for {other}, not {target.name}: {causes[0]}. "
                "Change target=, or make a drafter for this one with `specdec train`."
            )


def _dense_rows(matrix: Matrix, rows: mx.array) -> Matrix:
    taken = matrix.take(rows)
    return Matrix(taken.dense(), bias=taken.bias)
