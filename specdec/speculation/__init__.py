"""What drafters, gates and constraints are, and the one way in which each is called."""

from specdec.speculation.composite import CompositeDrafter, CompositeState
from specdec.speculation.cursor import DraftCursor
from specdec.speculation.draft import DraftTree
from specdec.speculation.protocols import (
    MAX_BEAM,
    MAX_WIDTH,
    Branching,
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
from specdec.speculation.traits import Traits, gate_traits_of, traits_of
