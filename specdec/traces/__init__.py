"""What a drafter would propose at every position, and any gate replayed over that with no model."""

from specdec.traces.simulate import Replay, replay
from specdec.traces.store import Trace, load_trace
