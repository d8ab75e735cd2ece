"""What a drafter with weights is built from. These names are public."""

from specdec.kernels import AttentionSpec, LayerCache, LayerParts, Layout, Matrix, Norm
from specdec.kernels.gradients import Places
from specdec.learned.batch import Batch
from specdec.learned.cached import CachedModel, DraftState, LayerCaches
from specdec.learned.drafter import LearnedDrafter
from specdec.learned.drafts import BuildsDrafts, DraftBuilder
from specdec.learned.head import Head
from specdec.learned.layers import LayerSpec, Mlp, SelfAttention
from specdec.learned.settings import Settings
from specdec.learned.weights import Weights
from specdec.target import Tap
from specdec.target.layer import Layer
from specdec.target.model import PREFILL_CHUNK

__all__ = [
    "PREFILL_CHUNK",
    "AttentionSpec",
    "Batch",
    "BuildsDrafts",
    "CachedModel",
    "DraftBuilder",
    "DraftState",
    "Head",
    "Layer",
    "LayerCache",
    "LayerCaches",
    "LayerParts",
    "LayerSpec",
    "Layout",
    "LearnedDrafter",
    "Matrix",
    "Mlp",
    "Norm",
    "Places",
    "SelfAttention",
    "Settings",
    "Tap",
    "Weights",
]
