"""The plain decoding that a drafter is timed against."""

from collections.abc import Iterable
from dataclasses import replace

from specdec.engine import Engine, Generation, Request
from specdec.kernels.stock.exact import ExactKernels
from specdec.target import Target


def plain_engine(target: Target, batch_size: int) -> Engine:
    kind = UnpaddedBaseline if isinstance(target.kernels, ExactKernels) else Engine
    return kind(target, batch_size=batch_size)


class UnpaddedBaseline(Engine):
    """The exact mode slows plain decoding, and a slow baseline would flatter a drafter. So the
    tokens are the exact mode's, and the time for each is that of a second, unpadded decoding."""

    def generate(self, requests: Iterable[Request]) -> list[Generation]:
        requests, kernels = list(requests), self.target.kernels
        assert isinstance(kernels, ExactKernels)
        exact = super().generate(requests)
        with kernels.unpadded():
            return list(map(_at_the_pace_of, exact, super().generate(requests)))


def _seconds_a_token(result: Generation) -> float:
    return result.decode_seconds / (len(result.tokens) - 1)


def _at_the_pace_of(exact: Generation, timed: Generation) -> Generation:
    scale = 1.0
    if exact.rounds and timed.rounds:
        scale = _seconds_a_token(timed) / _seconds_a_token(exact)
    rounds = [
        replace(
            r,
            verify_ms=r.verify_ms * scale,
            other_ms=r.other_ms * scale,
            draft_ms=r.draft_ms * scale,
        )
        for r in exact.rounds
    ]
    first = {name: getattr(timed, name) for name in ("prefill_seconds", "first_token_seconds")}
    return replace(exact, rounds=rounds, **first)
