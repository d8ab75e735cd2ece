"""Drafters for specdec. They use only its public names, as a drafter of your own would."""

from drafters.block import DFlash2Drafter, DFlashDrafter, DSparkDrafter
from drafters.eagle3 import Eagle3Drafter
from drafters.mix import MixDrafter
from drafters.model import ModelDrafter
from drafters.mtp import MtpDrafter
from drafters.ngram import NgramDrafter
from drafters.synthetic import SyntheticDrafter

__all__ = [
    "DFlash2Drafter",
    "DFlashDrafter",
    "DSparkDrafter",
    "Eagle3Drafter",
    "MixDrafter",
    "ModelDrafter",
    "MtpDrafter",
    "NgramDrafter",
    "SyntheticDrafter",
]
