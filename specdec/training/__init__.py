"""Self-distillation: the target answers prompts, and a drafter learns to foresee those answers."""

from specdec.training.fine_tuner import FineTuner
from specdec.training.online import OnlineDrafter
from specdec.training.trainer import train
