"""The same operators on stock MLX, in the model's own type. This is what a Mac runs."""

from specdec.kernels.stock.kernels import StockKernels
