"""Kernels with gradients. They have the decoding kernels' interface, so one model serves both."""

from specdec.kernels.gradients.attention import Places
from specdec.kernels.gradients.native import NativeGradients
from specdec.kernels.gradients.stock import LowRankMatrix, StockGradients
from specdec.kernels.interface import Kernels
from specdec.kernels.native import NativeKernels


def with_gradients(kernels: Kernels, byte_products: bool = True) -> StockGradients:
    """`byte_products` lets VNNI round the operands of matrix products to 8 bits."""
    if isinstance(kernels, NativeKernels):
        return NativeGradients(kernels, byte_products)
    return StockGradients()
