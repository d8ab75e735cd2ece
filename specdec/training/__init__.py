"""Self-distillation: the target answers prompts, and a drafter learns to foresee those answers."""

from specdec.training.options import TrainingOptions
from specdec.training.trainer import Report, train

__all__ = ["Report", "TrainingOptions", "train"]
