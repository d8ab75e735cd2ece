"""Drafters that fill in a masked block in one pass: DFlash, DFlash2, DSpark and Domino."""

from drafters.block.dflash import DFlashDrafter
from drafters.block.dflash2 import DFlash2Drafter
from drafters.block.domino import DominoDrafter
from drafters.block.dspark import DSparkDrafter
