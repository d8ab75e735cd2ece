from collections import Counter

import numpy as np
import pytest
from support.doubles import decode

from drafters import ModelDrafter, SyntheticDrafter
from specdec import FixedGate

PROMPT = [5, 6, 7, 5]


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.4), (-1, 0.7)])
def test_count_penalties_follow_openais_formula_with_any_drafter(
    target, relative, presence, frequency
):
    expected = []
    for _ in range(16):
        logits = np.array(target.logits(PROMPT + expected))[-1]
        for token, count in Counter(expected).items():
            logits[token] -= presence + frequency * count
        expected.append(int(logits.argmax()))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "max_tokens": 16}
    assert expected != decode(target, PROMPT, max_tokens=16).tokens
    assert decode(target, PROMPT, **options).tokens == expected
    assert decode(target, PROMPT, SyntheticDrafter(0.8), **options).tokens == expected
    tree = FixedGate(3, nodes=6)
    assert decode(target, PROMPT, ModelDrafter(relative), gate=tree, **options).tokens == expected
