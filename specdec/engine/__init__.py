"""One round: draft under the gate, verify, accept, commit."""

from specdec.engine.decoder import Decoder
from specdec.engine.drafter import Draft, DraftContext, Drafter
from specdec.engine.gate import MAX_WIDTH, Candidate, Features, Gate, Prices, Situation
from specdec.engine.records import Chunk, Generation, Round
from specdec.engine.sequence import Request

__all__ = [
    "MAX_WIDTH",
    "Candidate",
    "Chunk",
    "Decoder",
    "Draft",
    "DraftContext",
    "Drafter",
    "Features",
    "Gate",
    "Generation",
    "Prices",
    "Request",
    "Round",
    "Situation",
]
