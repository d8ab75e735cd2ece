"""Drafters for specdec. They use only its public names, as a drafter of your own would."""

from drafters.assistant import AssistantDrafter
from drafters.block import DFlash2Drafter, DFlashDrafter, DominoDrafter, DSparkDrafter
from drafters.eagle3 import Eagle3Drafter
from drafters.heads import HydraDrafter, MedusaDrafter
from drafters.lookahead import LookaheadDrafter
from drafters.mix import MixDrafter
from drafters.model import ModelDrafter
from drafters.mtp import MtpDrafter
from drafters.ngram import NgramDrafter
from drafters.peagle import PEagleDrafter
from drafters.recycling import RecyclingDrafter
from drafters.rest import RestDrafter
from drafters.skip import SkipDrafter
from drafters.sparse import SparseDrafter
from drafters.suffix import SuffixDrafter
from drafters.synthetic import SyntheticDrafter

__all__ = [
    "AssistantDrafter",
    "DFlash2Drafter",
    "DFlashDrafter",
    "DSparkDrafter",
    "DominoDrafter",
    "Eagle3Drafter",
    "HydraDrafter",
    "LookaheadDrafter",
    "MedusaDrafter",
    "MixDrafter",
    "ModelDrafter",
    "MtpDrafter",
    "NgramDrafter",
    "PEagleDrafter",
    "RecyclingDrafter",
    "RestDrafter",
    "SkipDrafter",
    "SparseDrafter",
    "SuffixDrafter",
    "SyntheticDrafter",
]
