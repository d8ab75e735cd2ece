"""Drafters with a head for each position of the draft: Medusa and Hydra."""

from drafters.heads.hydra import HydraDrafter
from drafters.heads.medusa import MedusaDrafter
