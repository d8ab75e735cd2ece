"""A residual stream in a rotated basis, which spreads outliers before quantising (as in QuaRot).

RMSNorm commutes with a rotation once its gain has moved into the matrices that follow. So the
model is an ordinary one with other weights, and only its hidden states differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from specdec.checkpoints.bun import Fold
from specdec.checkpoints.checkpoint import ROTATION, Checkpoint, check_whole
from specdec.errors import SpecdecError
from specdec.kernels import Kernels, Matrix, Projection
from specdec.store.formats import FileFormat
from specdec.target.families import find_family, text_model_of
from specdec.target.network import Network, Packed, Result, Wrapper
from specdec.weights.converter import MATRIX_MODULES, STACK_MODULES
from specdec.weights.files import serialise

FORMAT = FileFormat(1)
WRITERS = ("o_proj", "out_proj", "down_proj")  # add to the residual stream; the others read it

Change = Callable[[mx.array], mx.array]


class Rotation(NamedTuple):
    basis: mx.array  # (hidden, hidden), orthogonal: rotated = original @ basis
    gain: mx.array  # (hidden,): the final norm's gain, which is folded into the head

    def serialised(self) -> bytes:
        return serialise(self._asdict(), {"format_version": str(FORMAT.version)})


def read_rotation(checkpoint: Checkpoint, hidden: int) -> Rotation | None:
    if not (file := checkpoint.folder / ROTATION).exists():
        fold = Fold.read(checkpoint.folder)
        return _rotation_of(fold, hidden) if fold else None
    check_whole(file)
    loaded: Any = mx.load(str(file), return_metadata=True)
    tensors, version = loaded[0], loaded[1].get("format_version", "1")
    FORMAT.parse({"format_version": int(version) if version.isdecimal() else None}, file)
    shapes = {name: x.shape for name, x in tensors.items()}
    if shapes == {"basis": (hidden, hidden), "gain": (hidden,)}:
        rotation = Rotation(*(tensors[name].astype(mx.float32) for name in Rotation._fields))
        vector = mx.cos(mx.arange(hidden, dtype=mx.float32))
        if mx.allclose(rotation.basis @ (vector @ rotation.basis), vector, atol=0.05):
            return rotation
    raise SpecdecError(
        f"{file} must hold an orthogonal `basis` of {hidden} by {hidden}, and a `gain` of {hidden}."
        " Write it again."
    )


def _rotation_of(fold: Fold, hidden: int) -> Rotation:
    if fold.size != hidden:
        raise fold.refusal(f"has hiddenSize={fold.size}, where the model has {hidden}")
    if fold.gain is None:
        raise fold.refusal("has no final_gain")
    return Rotation(fold.rotate(mx.eye(hidden)), mx.array(fold.gain, mx.float32))


@dataclass(frozen=True)
class RotatedCheckpoint(Checkpoint):
    """A checkpoint as it is once rotated. Its head is no longer tied."""

    kernels: Kernels

    @classmethod
    def of(cls, checkpoint: Checkpoint, kernels: Kernels) -> "RotatedCheckpoint":
        if checkpoint.is_rotated:
            raise SpecdecError(f"{checkpoint.name} is rotated already. Leave quantize.rotate out.")
        return cls(checkpoint.name, checkpoint.folder, f"{checkpoint.revision}+rotated", kernels)

    @cached_property
    def digest(self) -> str:
        return f"{Checkpoint(self.name, self.folder, self.revision).digest}+rotated"

    @cached_property
    def rotation(self) -> Rotation:
        model, _ = super().open_model()
        is_gemma = any("pre_feedforward_layernorm" in layer for layer in model.layers)
        if is_gemma or not find_family(model):
            raise SpecdecError(
                f"{self.name} cannot be rotated: that needs a tuned family which norms only each "
                "layer's inputs. Leave quantize.rotate out."
            )
        if any("scales" in module or hasattr(module, "coded") for module in model.modules()):
            raise SpecdecError(f"{self.name} is quantised already. Rotate the original model.")
        gain = text_model_of(model).model.norm.weight.astype(mx.float32)
        return Rotation(random_basis(gain.size), gain)

    def open_model(self) -> tuple[nn.Module, dict[str, Any]]:
        basis = self.rotation.basis
        model, config = super().open_model()
        _rotate(text_model_of(model), self.kernels.projection([Matrix(basis.T)]))
        return model, untied(config)


def untied(config: dict[str, Any]) -> dict[str, Any]:
    inner = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return config | inner | {"tie_word_embeddings": False}


def random_basis(size: int) -> mx.array:
    """Seeded signs, then a Hadamard matrix, times a random rotation for the size's odd factor."""
    from scipy.linalg import hadamard  # it is slow to import

    random, even = np.random.default_rng(0), size & -size
    odd, _ = np.linalg.qr(random.normal(size=(size // even, size // even)))
    signs = random.choice([-1.0, 1.0], (size, 1))
    return mx.array((signs * np.kron(odd, hadamard(even) / even**0.5)).astype(np.float32))


def _rotate(model: nn.Module, into: Projection) -> None:
    """Folds each norm's gain into the matrices after it, and rotates them, lazily and in place."""

    def turned(x: mx.array) -> mx.array:
        """x @ basis"""
        rows = x.astype(mx.float32).reshape(-1, x.shape[-1])
        return into(rows).reshape(x.shape).astype(dtype)

    def reads(module: nn.Module, norm: nn.Module) -> None:
        module.weight = turned(module.weight * norm.weight.astype(mx.float32))

    body, dtype = model.model, model.model.embed_tokens.weight.dtype
    if "lm_head" not in model:
        model.lm_head = nn.Linear(1, 1, bias=False)
        model.lm_head.weight = body.embed_tokens.weight
    reads(model.lm_head, body.norm)
    body.embed_tokens.weight = turned(body.embed_tokens.weight)
    norms = [body.norm]
    for layer in body.layers:
        attention_norm, mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        norms += [attention_norm, mlp_norm]
        for path, module in layer.named_modules():
            if path.endswith(WRITERS):
                columns = turned(module.weight.swapaxes(-1, -2))
                module.weight = mx.contiguous(columns.swapaxes(-1, -2))
                if "bias" in module:
                    module.bias = turned(module.bias)
            elif isinstance(module, MATRIX_MODULES + STACK_MODULES):
                reads(module, attention_norm if "attn" in path else mlp_norm)
    for norm in norms:
        norm.weight = mx.ones_like(norm.weight)


class RotatedTable:
    """An embedding or a head, as it was before the rotation."""

    def __init__(self, table: Projection, into: Change, back: Change) -> None:
        self._table, self._into, self._back, self.nbytes = table, into, back, table.nbytes

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        return self._table(self._into(x), residual)

    def lookup(self, ids: mx.array) -> mx.array:
        return self._back(self._table.lookup(ids))


class RotatedNetwork(Wrapper):
    """Shows drafters the original basis. Decoding without taps pays nothing for it."""

    def __init__(self, inner: Network, rotation: Rotation) -> None:
        super().__init__(inner)
        self._rotation, kernels = rotation, inner.kernels
        basis = rotation.basis.astype(inner.embedding.lookup(mx.array([0])).dtype)
        into, back = (kernels.projection([Matrix(m)]) for m in (basis.T, basis))
        self._into, self._back = into, back
        self._gain = rotation.gain.astype(basis.dtype)
        self._inverse = inverse = mx.where(self._gain == 0, 0, 1 / self._gain)
        self.embedding = RotatedTable(inner.embedding, into, back)
        self.head = RotatedTable(
            inner.head, lambda x: into(x * inverse), lambda rows: back(rows) * inverse
        )

    def folded_by(self, fold: Fold) -> tuple[Network, Change] | None:
        """For a drafter that was folded with the model: the network as it is stored, and what turns
        a final state into that basis. None if the model has another rotation."""
        if fold.size != self.hidden_size:
            return None
        probe = mx.cos(mx.arange(fold.size, dtype=mx.float32))[None]
        if not mx.allclose(
            self._into(probe.astype(self._gain.dtype)), fold.rotate(probe), atol=0.1
        ):
            return None
        return self.inner, lambda x: self._into(x * self._inverse)

    def with_layers(self, kept: Sequence[int]) -> Network:
        return RotatedNetwork(self.inner.with_layers(kept), self._rotation)

    def __call__(self, batch: Packed) -> Result:
        if batch.tokens.ndim == 2:
            embeddings = self._into(batch.tokens.reshape(-1, self.hidden_size))
            batch = batch._replace(tokens=embeddings.reshape(batch.tokens.shape))
        logits, states = self.inner(batch)
        states = {tap: self._back(state) for tap, state in states.items()}
        return logits, {t: x * self._gain if t == "final" else x for t, x in states.items()}
