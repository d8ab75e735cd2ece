"""The operators that models are built from: our CPU primitives, or stock MLX."""

from specdec.kernels.buffers import release_buffers
from specdec.kernels.interface import (
    Activation,
    Attention,
    AttentionSpec,
    DeltaSpec,
    Experts,
    Filters,
    Kernels,
    KeyCache,
    LayerCache,
    LayerFunction,
    LayerParts,
    Layout,
    Matrix,
    Mixture,
    MixtureParts,
    MixtureSpec,
    Norm,
    Penalties,
    Projection,
    Rope,
    SharedExpert,
    Span,
)
from specdec.kernels.native import KERNEL_VERSION, MLX_VERSION
from specdec.kernels.select import available_kernels, select_kernels
from specdec.kernels.streams import borrow_streams, claim_stream
