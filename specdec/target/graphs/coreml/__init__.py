"""A decoder as a stateful Core ML package, with a function for each row count."""

import logging

# coremltools warns, as it is imported, of each framework and each part of Core ML that it misses.
logging.getLogger("coremltools").setLevel(logging.ERROR)

import coremltools.libmilstoragepython  # noqa: E402  # a build from source lacks it
import mlx.core as mx  # noqa: E402

from specdec.target.graphs.coreml.export import settle, write  # noqa: E402
from specdec.target.graphs.coreml.graph import load  # noqa: E402

DTYPE = mx.float16
