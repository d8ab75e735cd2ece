from types import SimpleNamespace

import numpy as np
import pytest
from support.doubles import situation

from specdec import BanditGate

PRICES = SimpleNamespace(verify=lambda rows, _: 0.9 + 0.1 * rows, draft=lambda w, *_: 0.12 * w)


def share_of_best(gate, acceptance, rounds):
    """Its rate over the best fixed width's, in short sequences against a coin."""
    rng, tokens, clock = np.random.default_rng(0), 0, 0.0
    for number in range(rounds):
        if number % 10 == 0:
            state = gate.start()
        (width,) = gate.plan(situation([state], PRICES))
        accepted = int(np.cumprod(rng.random(width) < acceptance).sum())
        gate.observe(state, width, accepted)
        tokens, clock = tokens + accepted + 1, clock + 1 + 0.22 * width
    best = max(sum(acceptance**i for i in range(w + 1)) / (1 + 0.22 * w) for w in range(9))
    return tokens / clock / best


@pytest.mark.parametrize("acceptance", [0.0, 0.4, 0.7, 0.95])
def test_it_comes_close_to_the_best_fixed_width_across_sequences(acceptance):
    assert share_of_best(BanditGate(), acceptance, 1500) > 0.93


def test_it_recovers_when_a_useless_drafter_becomes_right():
    share_of_best(gate := BanditGate(), 0.0, 1000)
    share_of_best(gate, 0.9, 2000)
    assert share_of_best(gate, 0.9, 500) > 0.9
