"""Metal kernels for what stock MLX lacks. MLX compiles them at run time, with no Xcode."""

from specdec.kernels.metal.kernels import ExactMetalKernels, MetalKernels
