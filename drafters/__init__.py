"""Drafters for specdec. They use only its public names, as a drafter of your own would."""

from drafters.model import ModelDrafter
from drafters.ngram import NgramDrafter
from drafters.synthetic import SyntheticDrafter

__all__ = ["ModelDrafter", "NgramDrafter", "SyntheticDrafter"]
