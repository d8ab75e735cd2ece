"""What a drafter with weights is built from. These names are public."""

from specdec.kernels import AttentionSpec, LayerCache, LayerParts, Layout, Matrix, Norm
from specdec.kernels.gradients import Places
from specdec.kernels.unfused import route
from specdec.learned.batch import Batch, Example
from specdec.learned.builds import BuildsDrafts
from specdec.learned.cached import CachedModel, DraftState, LayerCaches
from specdec.learned.drafter import LearnedDrafter
from specdec.learned.drafts import DraftBuilder, TreeBuilder
from specdec.learned.head import Head, cut_head
from specdec.learned.layers import LayerSpec, Mlp, SelfAttention
from specdec.learned.loader import Loader
from specdec.learned.loading import StoredWeights
from specdec.learned.losses import Loss, Teacher
from specdec.learned.pretrained import LowRankWeights, Pretrained, read_update
from specdec.learned.settings import Settings
from specdec.learned.stepwise import Scorer, StepDrafter, StepModel, split_rows
from specdec.learned.stored import Stored, is_made_for
from specdec.learned.target_cache import TargetAttention
from specdec.learned.trees import tree_builder
from specdec.learned.weights import Weights
from specdec.speculation import traits_of
from specdec.target import Tap
from specdec.target.layer import Layer
from specdec.target.network import PREFILL_CHUNK

__all__ = [
    "PREFILL_CHUNK",
    "AttentionSpec",
    "Batch",
    "BuildsDrafts",
    "CachedModel",
    "DraftBuilder",
    "DraftState",
    "Example",
    "Head",
    "Layer",
    "LayerCache",
    "LayerCaches",
    "LayerParts",
    "LayerSpec",
    "Layout",
    "LearnedDrafter",
    "Loader",
    "Loss",
    "LowRankWeights",
    "Matrix",
    "Mlp",
    "Norm",
    "Places",
    "Pretrained",
    "Scorer",
    "SelfAttention",
    "Settings",
    "StepDrafter",
    "StepModel",
    "Stored",
    "StoredWeights",
    "Tap",
    "TargetAttention",
    "Teacher",
    "TreeBuilder",
    "Weights",
    "cut_head",
    "is_made_for",
    "read_update",
    "route",
    "split_rows",
    "traits_of",
    "tree_builder",
]
