"""What drafters, gates and constraints are, and the one way in which each is called."""

from specdec.speculation.cursor import DraftCursor
from specdec.speculation.draft import DraftTree
from specdec.speculation.protocols import (
    MAX_BEAM,
    MAX_WIDTH,
    Candidate,
    Constraint,
    Draft,
    DraftContext,
    Drafter,
    Features,
    Gate,
    Prices,
    Situation,
    Verification,
)
from specdec.speculation.speculator import Speculator
from specdec.speculation.state import restoring

__all__ = [
    "MAX_BEAM",
    "MAX_WIDTH",
    "Candidate",
    "Constraint",
    "Draft",
    "DraftContext",
    "DraftCursor",
    "DraftTree",
    "Drafter",
    "Features",
    "Gate",
    "Prices",
    "Situation",
    "Speculator",
    "Verification",
    "restoring",
]
