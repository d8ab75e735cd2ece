"""What a drafter with weights is built from. These names are public."""

from specdec.kernels import AttentionSpec, LayerParts, Matrix, Norm
from specdec.kernels.gradients import Places
from specdec.learned.batch import Batch
from specdec.learned.drafter import LearnedDrafter
from specdec.learned.head import Head
from specdec.learned.settings import Settings
from specdec.learned.weights import Weights
from specdec.target.model import PREFILL_CHUNK

__all__ = [
    "PREFILL_CHUNK",
    "AttentionSpec",
    "Batch",
    "Head",
    "LayerParts",
    "LearnedDrafter",
    "Matrix",
    "Norm",
    "Places",
    "Settings",
    "Weights",
]
