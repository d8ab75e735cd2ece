"""Stand-ins and spies for the engine's tests."""

import itertools

import specdec
from specdec import Draft, Drafter, FixedGate, Gate, Situation
from specdec.speculation import Candidate


def decode(target, prompt, drafter=None, width=4, **options):
    """Fixed width, and no end token unless one is given."""
    options = {"gate": FixedGate(width), "max_tokens": 24, "end_tokens": [], **options}
    return specdec.generate(target, prompt, drafter=drafter, **options)


def trace(result):
    return [(r.width, r.drafted, r.accepted, r.emitted, r.context) for r in result.rounds]


class FunctionDrafter(Drafter):
    def __init__(self, function):
        self.function = function

    def propose(self, state, width):
        return Draft(self.function(state, width))


class ScriptedGate(Gate):
    """Goes round and round a list of widths."""

    def __init__(self, widths):
        super().__init__(max(widths))
        self.widths = widths

    def start(self):
        return itertools.cycle(self.widths)

    def plan(self, situation):
        return [next(candidate.state) for candidate in situation.candidates]


def spy_on_passes(monkeypatch, target):
    """Returns a list that gets, for each pass, every sequence's row count."""
    passes, forward = [], target.forward

    def spy(batch, taps=()):
        passes.append([len(rows.tokens) for rows in batch])
        return forward(batch, taps)

    monkeypatch.setattr(target, "forward", spy)
    return passes


def situation(states, prices, limit=8, context=100, drafter=""):
    """For calling a gate with no engine, and so with no text."""
    return Situation([Candidate(s, context, limit, None) for s in states], 0, prices, drafter)


def drain(engine):
    """Steps to the end, and returns each request's last chunk by its id."""
    last = {}
    while engine.busy:
        last |= {chunk.id: chunk for chunk in engine.step() if chunk.result}
    return last
