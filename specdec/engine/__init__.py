"""The decoding loop: requests come and go, and each round drafts, verifies, accepts and commits."""

from specdec.engine.engine import Engine
from specdec.engine.outputs import Chunk, Generation, Logprobs, Round
from specdec.engine.request import Request
