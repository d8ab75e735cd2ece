"""Self-distillation: the target answers prompts, and a drafter learns to foresee those answers."""

from specdec.training.trainer import train
