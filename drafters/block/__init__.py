"""Drafters that fill in a whole block of masked tokens in one pass: DFlash, DFlash2 and DSpark."""

from drafters.block.dflash import DFlashDrafter
from drafters.block.dflash2 import DFlash2Drafter
from drafters.block.dspark import DSparkDrafter
